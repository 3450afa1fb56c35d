"""PyTorch. Only `adapter`, `dynamo` and `private` may be imported before PyTorch itself is."""

from dlpack_bridge._adapters.torch.adapter import ADAPTER

__all__ = ["ADAPTER"]
