"""All that touches TensorRT and CUDA. It needs only NumPy, and runs on Python 3.6 and later.

With `python=`, this folder is sent to that Python as text, with `errors.py` and `machine.py`.
So it imports nothing else from the package, and takes and gives only plain data.
"""
