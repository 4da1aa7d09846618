"""Finds the tensors that a weight loader was given and never read."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, strided
from torch.utils._python_dispatch import TorchDispatchMode


class ReadTracker(TorchDispatchMode):
    """vLLM's loaders skip unknown names, and count a fused layer as loaded once any part of it is."""

    def __init__(self) -> None:
        super().__init__()
        self.unread: dict[str, None] = {}
        self._addresses: WeakKeyDictionary[UntypedStorage, dict[str, range]] = WeakKeyDictionary()

    def watch(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, given in tensors:
            tensor = given.contiguous()
            self.unread[name] = None
            span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            self._addresses.setdefault(tensor.untyped_storage(), {})[name] = span
            yield name, tensor

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in () if function.is_view else args:
            for tensor in each if isinstance(each, list | tuple) else (each,):
                if isinstance(tensor, Tensor) and tensor.layout is strided:
                    self._mark(tensor)
        return function(*args, **(kwargs or {}))

    def _mark(self, tensor: Tensor) -> None:
        spans = self._addresses.get(tensor.untyped_storage(), {})
        address = tensor.data_ptr() if spans else 0
        if name := next((name for name, span in spans.items() if address in span), None):
            del spans[name], self.unread[name]
