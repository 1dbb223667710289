from functools import partial

import pytest

import torch_relax_div as trd
from support.harness import build, export
from support.marks import exhaustive
from support.more_models import MORE_MODELS
from support.zoo import MODELS
from torch_relax_div.comparison import Reference


@pytest.mark.parametrize("name", [*MODELS, *exhaustive(MORE_MODELS)])
def test_matches_eager(name):
    case = (MODELS | MORE_MODELS)[name]()
    exported = export(case.module, case.args, case.dynamic_shapes)
    runs = build(trd.from_exported_program(exported)), trd.compile(exported)
    for args in filter(None, (case.args, case.other_args)):
        reference = Reference(partial(case.module, *args))
        for run in runs:
            assert not reference.differences(run(*args))
