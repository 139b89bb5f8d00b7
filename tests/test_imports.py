"""Heavy libraries are imported only by the code that uses them."""

import subprocess
import sys

from support import ROOT

HEAVY = ["fsspec", "huggingface_hub", "matplotlib", "pyarrow", "pydantic_monty", "scipy.stats"]
HEAVY += ["tensorflow_datasets", "wandb"]
PROGRAM = f"""
import sys
import sflm_jax

sflm_jax.load("tests/formats/1-hashed/export").generate(["a"], steps=1)
sflm_jax.train, sflm_jax.evaluate  # Imports the train loop and every scorer.
print([name for name in {HEAVY} if name in sys.modules])
"""


def test_generating_and_importing_the_trainer_load_no_heavy_library():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT, text=True)
    assert output.strip() == "[]"
