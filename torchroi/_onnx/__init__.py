"""The ops in standard ONNX operators, which stand in for them under ``torch.onnx.export``."""
