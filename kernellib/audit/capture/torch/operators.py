"""Runs each torch operator on meta tensors for its shapes, and on their known contents for its values."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from kernellib.audit.capture import frames, recording
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import (
    contents,
    derivations,
    escapes,
    host_reads,
    masks,
    simulated,
    written,
)
from kernellib.audit.capture.tensors.bounds import RULES, Bounds, Operand, constant
from kernellib.audit.capture.tensors.contents import Known
from kernellib.audit.capture.tensors.samples import any_top, move_to_extremes
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.ranges.varying import Varying

# What "cuda" is turned into. The index tells it from the plain "meta" that torch copies from a tensor.
GPU = torch.device("meta", 0)
CPU = torch.device("cpu")

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These take only the shape from their first argument.
_OVERWRITES = {"copy", "fill", "zero", "random", "normal", "uniform", "exponential"}
_UNDECLARED_VIEWS = {"_unsafe_view", "lift_fresh", "set", "_reshape_alias"}
_CHOOSES = {"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"}
_SCATTERS = {"index_put", "scatter", "index_copy"}
_INDEXED_WRITES = {*_SCATTERS, "index_fill", "put"}
# These use only some elements of their operands.
_PICKS = {*_INDEXED_WRITES, "index", "index_select", "gather", "embedding", "where", "masked_fill", "tril", "triu"}
_RANDOM_FILLS = {"bernoulli", "cauchy", "geometric", "log_normal"}
_MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
# Above this many elements in an operand, a half-precision product on the CPU takes tens of milliseconds.
_MOST_MULTIPLIED = 2**14


def run_operator(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = op._schema.name.partition("::")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    inputs = _tensors((args, kwargs))
    if name == "_local_scalar_dense":
        return host_reads.truth(args[0]) if args[0].dtype == torch.bool else host_reads.number(args[0])
    if name in ("equal", "allclose"):
        return bool(host_reads.compare(op, *args, **kwargs))
    if name == "resize":
        return _resize(op, args, kwargs)
    if op.is_view or torch.Tag.inplace_view in op.tags or name in _UNDECLARED_VIEWS:
        return op(*args, **kwargs)
    if name in ("_pin_memory", "_assert_async"):
        return args[0].clone() if name == "_pin_memory" else None
    layouts = {kwargs.get("layout") or torch.strided, *(tensor.layout for tensor in inputs)}
    if layouts != {torch.strided} or "sparse" in name:
        return escapes.run_untracked(op, args, kwargs)
    narrowed = masks.narrowed(name, args)
    if name in ("index", "index_put"):
        args = _without_masks(name, args)
    call = _Call(op, name, args, {key: value for key, value in kwargs.items() if key != "pin_memory"}, narrowed)
    result = derivations.follow(op, name, args, kwargs, call.run)
    if not op._schema.is_mutable:
        masks.remember(name, args, result)
    return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor if tensor.is_meta else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)
    )


def _count_memory(storage: torch.UntypedStorage) -> None:
    run = recording.current()
    run.allocate(storage.nbytes())
    weakref.finalize(storage, run.allocate, -storage.nbytes())


def _resize(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    nbytes = args[0].untyped_storage().nbytes()
    result = op(*args, **kwargs)
    if result.untyped_storage().nbytes() != nbytes:
        contents.state_of(result).forget()
        written.add(result, None)
    return result


def _without_masks(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """Turn `x[mask]` into `x[positions]`, which needs the values of the mask alone."""
    if name == "index_put" and args[2].numel() == 1:
        return args
    indices: list[torch.Tensor | None] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool
        indices += run_operator(torch.ops.aten.nonzero.default, [index], {}).unbind(1) if is_mask else [index]
    return (args[0], indices, *args[2:])


class _Call:
    """One call of an operator that makes or changes values."""

    def __init__(
        self, op: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any], narrowed: dict[int, Bounds]
    ) -> None:
        self.op, self.name, self.args, self.kwargs, self.narrowed = op, name, args, kwargs, narrowed
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        changed = [
            argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write
        ]
        self.targets = _tensors([given.get(argument.name) for argument in changed])
        self.outs = {argument.name for argument in changed if argument.kwarg_only}
        self.inputs = _tensors((args, kwargs))
        shape_only = name.endswith("_like") or name.startswith("new_") or (name in _OVERWRITES and bool(self.targets))
        read = _tensors((args[shape_only:], {key: value for key, value in kwargs.items() if key not in self.outs}))
        self.read, self.given = read, given
        self.known = {id(tensor): contents.known_of(tensor) for tensor in read}
        self.replaces_target = name in _SCATTERS and bool(self.targets) and self._scatters_everywhere(given)
        if self.replaces_target:
            blank = torch.zeros(args[0].shape, dtype=args[0].dtype) if contents.is_small(args[0]) else None
            self.known[id(args[0])] = Known(blank, exact=True)
        self.random = torch.Tag.nondeterministic_seeded in op.tags
        self.exact = not self.random and all(known.exact for known in self.known.values())
        self.random_inputs = frozenset[RandomInput]().union(*(known.random_inputs for known in self.known.values()))
        self.has_samples = all(known.sample is not None for known in self.known.values())

    def _scatters_everywhere(self, given: dict[str, Any]) -> bool:
        """As in `inverse[order] = positions`, after which nothing is left of an uninitialised `inverse`."""
        target, indices = self.args[0], given.get("indices", [given.get("index")])
        if given.get("accumulate") or given.get("reduce") or self.outs or target.dim() != 1:
            return False
        if sum(tensor is target for tensor in self.inputs) > 1 or indices[0].dtype == torch.bool:
            return False
        index = self.known[id(indices[0])]
        if index.exact and index.sample is not None:
            return (index.sample % max(len(target), 1)).unique().numel() == len(target)
        bounds = index.bounds
        is_permutation = bounds is not None and bounds.distinct and (bounds.low, bounds.high) == (0, len(target) - 1)
        return is_permutation and indices[0].numel() == len(target)

    def run(self) -> Any:
        device = self.kwargs.get("device")
        inherited = device != CPU and any(map(contents.on_device, self.inputs))
        to_device = inherited or device == GPU or (device is not None and device.type == "meta" and not self.inputs)
        # Bounds come first: an operator that works in place changes the samples that they are measured on.
        bounds = self._bounds() if not (self.exact and self._stays_on_cpu(to_device)) else []
        if self._stays_on_cpu(to_device):
            if self._shape_depends_on_values():
                self._read_for_a_shape(self.has_samples)
            result = self.op(*self.args, **self.kwargs)
            samples = _tensors(self.targets or result) if self.has_samples else []
        else:
            result, samples = self._run_on_meta(to_device)
        outputs = self.targets or _tensors(result)
        if self.name in ("_to_copy", "copy") and outputs[0].dtype in contents.INTEGERS - {torch.bool}:
            self._note_a_wrapping_cast(self.args[self.name == "copy"], outputs[0].dtype)
        if self.name in _CHOOSES and not self.exact and any(bound and bound.attained for bound in bounds):
            self.random_inputs |= {RandomInput(without_repeats=True, from_unknown_scores=not self.has_samples)}
        for place, output in enumerate(outputs):
            sample = samples[place] if place < len(samples) and self.name not in _UNINITIALISED else None
            output_bounds = bounds[place] if place < len(bounds) else None
            contents.overwrite(output, self._known_output(output, sample, output_bounds))
        for target in self.targets:
            escapes.check_write(target)
        self._note_written_bytes(outputs)
        return result

    def _note_written_bytes(self, outputs: list[torch.Tensor]) -> None:
        is_indexed = self.name in _INDEXED_WRITES and bool(self.targets) and not self.outs and self._only_places()
        fills = self.replaces_target or (self.random and bool(self.targets) and self.name in _RANDOM_FILLS)
        read = self.read[is_indexed or fills :]
        for tensor in read:
            written.note_read(tensor, is_whole=self.name not in _PICKS)
        for target in self.targets:
            if is_indexed and not fills:
                indices = self._indices_by_axis()
                written.note_write(target, is_certain=bool(indices), indices=indices)
            else:
                # An operator that works in place may keep an unwritten value, as `add_` does, or replace it.
                written.note_write(target, is_certain=not any(target is it for it in read))
        if self.name in _UNINITIALISED and not self.targets:
            written.note_allocation(outputs[0])

    def _indices_by_axis(self) -> dict[int, Known]:
        """Empty for `scatter_` and `put_`, whose indices do not pick whole slices."""
        if self.name == "index_put":
            return {axis: self.known[id(it)] for axis, it in enumerate(self.args[1]) if it is not None}
        if self.name in ("index_copy", "index_fill") and self.args[0].dim():
            return {self.args[1] % self.args[0].dim(): self.known[id(self.args[2])]}
        return {}

    def _only_places(self) -> bool:
        """Whether an indexed write neither combines values with the old ones nor picks among those with a mask."""
        has_mask = any(tensor.dtype == torch.bool for tensor in _tensors(self.given.get("indices")))
        return not (self.given.get("accumulate") or self.given.get("reduce") or has_mask)

    def _note_a_wrapping_cast(self, source: Any, dtype: torch.dtype) -> None:
        bounds = self.known[id(source)].range() if id(source) in self.known and source.dtype != dtype else None
        if bounds is not None and contents.fitted(bounds, dtype) is None:
            # Wrapped values are harmless as data, but an access that uses them as an index must not count as proved.
            self.exact, where = False, frames.user_line()
            recording.current().note(
                f"torch's own cast to {dtype} at {short_place(where.file, where.line)} may wrap. "
                "Its result counts as any value of that type."
            )

    def _stays_on_cpu(self, to_device: bool) -> bool:
        if to_device or any(tensor.is_meta for tensor in self.inputs):
            return False
        may_grow = not self.inputs or self.name == "repeat" or self.name.startswith("new_")
        if self.targets or not (may_grow or any(t.numel() > t.untyped_storage().nbytes() for t in self.inputs)):
            return True
        return all(tensor.numel() <= contents.MOST_INTEGERS for tensor in _tensors(self._shapes()))

    def _shapes(self) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, _as_meta, (self.args, self.kwargs))
        if torch.Tag.pointwise in self.op.tags:
            # No shape depends on such an operand, and torch's shape functions would turn it into a float.
            args, kwargs = tree_map(lambda it: it.example if isinstance(it, Varying) else it, (args, kwargs))
        takes_device = any(argument.name == "device" for argument in self.op._schema.arguments)
        return self.op(*args, **(kwargs | {"device": GPU} if takes_device else kwargs))

    def _run_on_meta(self, to_device: bool) -> tuple[Any, list[torch.Tensor]]:
        sampled = None
        if self._shape_depends_on_values():
            result, sampled = self._run_for_its_shape()
        else:
            try:
                result = self._shapes()
            except NotImplementedError:
                result, sampled = self._run_for_its_shape()
        outputs = self.targets or _tensors(result)
        if not self.targets:
            for output in outputs:
                contents.state_of(output).on_device = to_device
                if to_device:
                    _count_memory(output.untyped_storage())
        if sampled is None and self.name not in _UNINITIALISED and all(map(contents.is_small, outputs)):
            sampled = self._run_on_samples()
        if not sampled and simulated.is_on():
            sampled = self._any_choice(outputs)
        samples = sampled or []
        if self.targets:
            for target, sample in zip(self.targets, samples, strict=False):
                if not target.is_meta:
                    target.detach().copy_(sample)
            originals = iter(self.targets)
            return tree_map_only(torch.Tensor, lambda tensor: next(originals, tensor), result), samples
        if to_device or not all(map(contents.is_small, outputs)):
            return result, samples
        values = iter(samples)
        result = tree_map_only(torch.Tensor, lambda tensor: _on_cpu(tensor, next(values, None)), result)
        return result, _tensors(result) if samples else []

    def _shape_depends_on_values(self) -> bool:
        if self.name == "index" or self.kwargs.get("output_size") is not None:
            return False
        return torch.Tag.dynamic_output_shape in self.op.tags

    def _run_for_its_shape(self) -> tuple[Any, list[torch.Tensor]]:
        if self.name == "bincount" and len(self.args) == 3 and self.args[1] is None:
            bounds = self.known[id(self.args[0])].range()
            if bounds is not None and bounds.high < self.args[2]:
                return torch.empty(self.args[2], dtype=torch.int64, device=GPU), self._run_on_samples()
        samples = self._run_on_samples()
        self._read_for_a_shape(bool(samples))
        shapes = tuple(map(_as_meta, samples))
        return shapes if len(self.op._schema.returns) > 1 else shapes[0], samples

    def _read_for_a_shape(self, has_samples: bool) -> None:
        if not has_samples:
            recording.current().stop(f"The shape that {self.op} returns depends on values that only a real run gives.")
        if self._shape_depends_on_values():
            host_reads.mark_read(self.random_inputs)

    def _run_on_samples(self) -> list[torch.Tensor]:
        if self.name in _MATRIX_PRODUCTS and any(tensor.numel() > _MOST_MULTIPLIED for tensor in self.inputs):
            return []
        if any(isinstance(it, Varying) for it in tree_leaves((self.args, self.kwargs))):
            return []
        if not self.has_samples and not self._chooses_by_unknown_scores():
            return []
        samples = {id(tensor): self._sample(tensor) for tensor in self.inputs}
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: samples[id(tensor)], (self.args, self.kwargs))
        if "device" in kwargs:
            kwargs["device"] = CPU
        try:
            result = self.op(*args, **kwargs)
        except (RuntimeError, IndexError):
            # The CPU lacks some operators for some types. The result is then unknown, which is always safe.
            return []
        return [samples[id(target)] for target in self.targets] or _tensors(result)

    def _chooses_by_unknown_scores(self) -> bool:
        """An index that is chosen by comparing unknown floats may be any candidate, so any floats give a sample."""
        scores = self.args[0] if self.name in _CHOOSES and len(self.inputs) == 1 else None
        return scores is not None and scores.is_floating_point() and scores.numel() <= contents.MOST_INTEGERS

    def _any_choice(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """A sample of the indices alone, where the scores are too many to be drawn."""
        if self.name not in ("topk", "argmax", "argmin") or self.targets or self.has_samples:
            return []
        scores, chosen, axis = self.args[0], outputs[-1], self.given.get("dim", -1 if self.name == "topk" else None)
        if not (scores.is_floating_point() and scores.dim() and chosen.is_meta and contents.on_device(chosen)):
            return []
        if axis is None or not contents.is_small(chosen) or not chosen.numel():
            return []
        if self.name == "topk":
            return [torch.empty(0), any_top(chosen.shape, axis, scores.shape[axis])]
        return [torch.randint(scores.shape[axis], chosen.shape)]

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        known = self.known.get(id(tensor))
        if known is None:
            shape = () if self.name.startswith("new_") else tensor.shape
            return torch.empty(shape, dtype=tensor.dtype)
        if known.sample is None:
            return torch.rand(tensor.shape).to(tensor.dtype)
        return known.sample.clone() if any(tensor is target for target in self.targets) else known.sample

    def _bounds(self) -> list[Bounds | None]:
        rule: Callable[..., Any] | None = RULES.get(self.name)
        if rule is None or self._narrows_a_number():
            return []
        options = {key: value for key, value in self.kwargs.items() if key not in self.outs}
        args, kwargs = tree_map_only(torch.Tensor, self._operand, (self.args, options))
        if self.replaces_target:
            args = (args[2 if self.name == "index_put" else 3], *args[1:])
        bounds = rule(*args, **kwargs)
        return list(bounds) if isinstance(bounds, tuple) else [bounds]

    def _narrows_a_number(self) -> bool:
        """torch casts a number to the tensor's type, so that `int32_tensor < 2**31` is false."""
        narrow = {tensor.dtype for tensor in self.inputs if id(tensor) in self.known} & contents.INTEGERS - {torch.bool}
        numbers = [constant(value) for value in self.args if isinstance(value, int)]
        numbers += [
            bounds for t in self.inputs if t.dim() == 0 and (bounds := self._operand(t).bounds) and len(narrow) > 1
        ]
        return any(contents.fitted(number, dtype) is None for number in numbers for dtype in narrow)

    def _operand(self, tensor: torch.Tensor) -> Operand:
        known = self.known.get(id(tensor), Known())
        return Operand(
            self.narrowed.get(id(tensor)) or known.range(),
            tuple(tensor.shape),
            tensor.is_floating_point() and not known.exact,
        )

    def _known_output(self, output: torch.Tensor, sample: torch.Tensor | None, bounds: Bounds | None) -> Known:
        if sample is not None and output.is_floating_point() and not self.has_samples:
            sample = None
        if sample is not None and (sample.shape != output.shape or sample.dtype != output.dtype):
            sample = None
        bounds = contents.fitted(bounds, output.dtype)
        varying = [tensor for tensor in self.inputs if (known := self.known.get(id(tensor))) and _varies(known)]
        if bounds is not None and self.name not in _CHOOSES and any(t.numel() != output.numel() for t in varying):
            bounds = bounds.loosened()
        random_inputs = self.random_inputs
        from_random_floats = not self.exact and not random_inputs and sample is not None
        if (self.random or from_random_floats) and output.dtype in contents.INTEGERS:
            random_inputs |= {RandomInput(without_repeats=self.name == "randperm")}
        if bounds is not None and not self.exact and output.numel():
            if sample is None:
                sample = self._extreme_of_a_draw(output, bounds)
            else:
                move_to_extremes(self.name, sample, bounds)
        known = Known(sample, self.exact and sample is not None, bounds, random_inputs)
        return replace(known, random_inputs=frozenset()) if bounds is not None and bounds.constant else known

    def _extreme_of_a_draw(self, output: torch.Tensor, bounds: Bounds) -> torch.Tensor | None:
        """A draw that is too large for a sample may hold both ends of its range too."""
        drawn = self.known[id(self.args[0])].bounds if self.name in ("max", "min") and len(self.args) == 1 else None
        if drawn is None or not drawn.attained:
            return None
        return torch.tensor(bounds.high if self.name == "max" else bounds.low, dtype=output.dtype)


def _varies(known: Known) -> bool:
    return known.bounds is not None and not known.bounds.constant


def _on_cpu(shape: torch.Tensor, sample: torch.Tensor | None) -> torch.Tensor:
    tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype)
    return tensor.zero_() if sample is None else tensor.copy_(sample)
