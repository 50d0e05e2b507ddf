"""Loads each kind of workload, and produces its inputs and the expected values that its files define.

The `onnx_*` modules need onnx but not TVM. `python_workload` and `python_data` need TVM, and `torch_models`
needs PyTorch too. Failure messages are stored and group alerts across nights, so do not reword them.
"""
