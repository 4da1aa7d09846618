"""Finds the tensors that a weight loader was given and never copied into a model."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, strided
from torch.utils._python_dispatch import TorchDispatchMode


class CopyTracker(TorchDispatchMode):
    """Follows each tensor, and what is computed from it, until that is written into real memory.

    vLLM's own report cannot be used. Its loaders skip unknown names, count a fused layer as loaded once any
    part of it is, and may copy into a placeholder on the meta device.
    """

    def __init__(self) -> None:
        super().__init__()
        self.left: dict[str, None] = {}
        self._addresses: WeakKeyDictionary[UntypedStorage, dict[str, range]] = WeakKeyDictionary()

    def watch(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, given in tensors:
            self.left[name] = None
            self._follow(name, tensor := given.contiguous())
            yield name, tensor

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        outputs = [] if function.is_view else [*_in_memory([result])]
        for tensor in _in_memory(args) if outputs else ():
            spans = self._addresses.get(tensor.untyped_storage(), {})
            for name in [name for name, span in spans.items() if tensor.data_ptr() in span]:
                if function._schema.is_mutable:
                    del spans[name]
                    self.left.pop(name, None)
                else:
                    for output in outputs:
                        self._follow(name, output)
        return result

    def _follow(self, name: str, tensor: Tensor) -> None:
        start = tensor.data_ptr()
        self._addresses.setdefault(tensor.untyped_storage(), {})[name] = range(start, start + tensor.nbytes)


def _in_memory(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _in_memory(value)
        elif isinstance(value, Tensor) and not value.is_meta and value.layout is strided:
            yield value
