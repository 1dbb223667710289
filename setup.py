"""Builds the runtime, which is C. All else is in setup.cfg."""

from glob import glob

from setuptools import Extension, setup

RUNTIME = "python/torch_relax_div/runtime"

setup(
    ext_modules=[
        Extension(
            "torch_relax_div.runtime.native",
            [f"{RUNTIME}/native.c", *sorted(glob(f"{RUNTIME}/c/*.c"))],
            depends=glob(f"{RUNTIME}/c/*.h"),
            libraries=["dl", "pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
