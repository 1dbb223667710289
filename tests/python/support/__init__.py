"""Cases, builds and judges that the tests and the scripts share."""

import os

os.environ.setdefault("TORCH_RELAX_DIV_CACHE", "")  # A script must build what it checks or times.
