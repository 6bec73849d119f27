"""All that touches TensorRT and CUDA. It needs only NumPy, and runs on Python 3.6 and later.

With `python=`, this folder is sent to that Python as text, with `errors.py` and `machine.py`.
So it imports nothing else from the package, and takes and gives only plain data.

The saved scripts are made of `setup.py`, `engine.py`, `plugins.py` and what those import. These
modules import names and not modules from each other, and no two define the same name.
"""
