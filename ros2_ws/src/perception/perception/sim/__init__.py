"""The simulated FR3, its tasks and their scripted experts."""

import os

# With so few triangles, Mesa's render threads cost more than they save, and compete with inference
# for a core.
os.environ.setdefault("LP_NUM_THREADS", "0")
