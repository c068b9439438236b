"""The emulated hosts: engines, APIs, programs and the lab that runs them."""

import wire  # noqa: F401 (it chooses between the compiled modules and their sources)
