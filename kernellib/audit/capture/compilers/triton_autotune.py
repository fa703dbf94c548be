"""Replaces timing in Triton's autotuner. Each configuration is launched, and the first that compiles wins."""

import ast
import contextlib
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import triton.compiler
from triton.runtime.autotuner import Autotuner, Config

from kernellib.audit.capture import patches, recording
from kernellib.audit.capture.compilers import triton_sizes, triton_winner
from kernellib.audit.capture.compilers.triton_winner import AnyWinner, state_of
from kernellib.audit.capture.launching import Effects
from kernellib.audit.capture.tensors import memory
from kernellib.audit.model.findings import Write
from kernellib.audit.model.runs import FIRST_CONFIG_ONLY, SOME_CONFIGS_ONLY
from kernellib.audit.model.written import Written, by_each

# Triton's front end holds the GIL, and takes about a tenth of the time to compile.
_MOST_COMPILERS = 8
_NOT_RUN = [math.inf] * 3
_parsing = threading.RLock()


@dataclass
class Tuning:
    """One call of an autotuned kernel."""

    tuner: Any
    arguments: tuple[Any, ...]
    # The configuration that is being launched.
    config: str | None = None
    compile_only: bool = False
    key: tuple[Any, ...] = ()
    # The configurations that compile and fit the card, by name.
    timed: dict[str, Config] = field(default_factory=dict)
    # A real autotuner times the configurations only when it first meets a key.
    is_new_key: bool = False
    n_discarded: int = 0
    # Every configuration must see the tensors as they were, so their writes wait until the last has been launched.
    deferred_writes: list[Effects] = field(default_factory=list)
    # While this is set, a kernel that needs compiling is handed to `compilers`, and not waited for.
    compiles_ahead: bool = False
    compilers: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
    )
    compiled: dict[str, Future[Any]] = field(default_factory=dict)
    # Whether the grid's callback or a hook has stored something, which then tells what was launched last.
    has_leaked: bool = False

    @property
    def winner(self) -> str | None:
        """The first that was timed. Triton launches it last."""
        return next(iter(self.timed), None)


_tuning: ContextVar[Tuning | None] = ContextVar("tuning", default=None)
_real_run, _real_prune, _real_bench = Autotuner.run, Autotuner.prune_configs, Autotuner._bench
_real_compile = triton.compiler.compile


def tuning_of(kernel: Any) -> Tuning | None:
    """None unless this kernel is being tuned. A hook may launch other kernels in the meantime."""
    tuning = _tuning.get()
    return tuning if tuning is not None and tuning.tuner.base_fn is getattr(kernel, "fn", None) else None


def install() -> None:
    for name, mock in (("run", _run), ("prune_configs", _prune), ("_bench", _bench)):
        patches.replace(Autotuner, name, mock)
    triton_winner.install()
    patches.replace(triton.compiler, "compile", _compile)
    patches.wrap(ast, "parse", parse_in_turn)


def parse_in_turn(parse: Any, *args: Any, **kwargs: Any) -> Any:
    """Python 3.11 raises SystemError if two threads build syntax trees at once, as the compiling threads would."""
    with _parsing:
        return parse(*args, **kwargs)


def _run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    # A remembered winner would hide the other configurations. A choice that the user has put in the cache stays.
    for key in vars(tuner).pop("audited_keys", ()):
        dict.pop(tuner.cache, key, None)
    tuning, chosen_by_the_user = Tuning(tuner, args), set(tuner.cache)
    if chosen_by_the_user:
        triton_sizes.fix_values(*args, *kwargs.values())
    tuner.cache_results = False
    token = _tuning.set(tuning)
    try:
        result = _real_run(tuner, *args, **kwargs)
        if tuning.has_leaked and len(tuning.timed) > 1:
            winner = AnyWinner(tuning.key, tuning.timed).choose()
            tuner.cache.update(dict.fromkeys(tuner.cache.keys() - chosen_by_the_user, winner))
            tuning.config = str(winner)
            result = _real_run(tuner, *args, **kwargs)
    finally:
        _tuning.reset(token)
        tuning.compilers.shutdown(cancel_futures=True)
        tuner.audited_keys = tuner.cache.keys() - chosen_by_the_user
        with memory.unmocked():
            _apply_any_of(tuning.deferred_writes)
    if len(tuning.timed) > 1:
        tuner.best_config = any_winner = AnyWinner(tuning.key, tuning.timed)
        tuner.cache.update(dict.fromkeys(tuner.audited_keys, any_winner))
    if tuning.n_discarded > 0:
        recording.current().note(
            f"Triton discards {tuning.n_discarded} of the {len(tuner.configs)} autotune configurations of "
            f"{tuner.base_fn.__name__}, which are pruned, fail a static assertion or do not fit the card."
        )
    return result


def launch_each(kernel: Any, launches: Mapping[str, Callable[[], object]]) -> None:
    """For another autotuner than Triton's, which has compiled `kernel` for each of these configurations."""
    run, tuning = recording.current(), Tuning(SimpleNamespace(base_fn=kernel.fn), ())
    token = _tuning.set(tuning)
    try:
        for place, (config, launch) in enumerate(launches.items()):
            if place == 0 or _is_wanted(run, config):
                tuning.config = config if len(launches) > 1 else None
                launch()
    finally:
        _tuning.reset(token)
        with memory.unmocked():
            _apply_any_of(tuning.deferred_writes)


def _is_wanted(run: recording.Recording, config: str) -> bool:
    """Whether to audit a configuration that is not the first. If not, the report says so."""
    if run.all_configs or config in (run.also_configs or ()):
        return True
    run.note(FIRST_CONFIG_ONLY if run.also_configs is None else SOME_CONFIGS_ONLY)
    return False


def _apply_any_of(effects: list[Effects]) -> None:
    """On a GPU any configuration may win, so each tensor may hold what any one of them would have left in it."""
    tensors = [tensor for named, _ in effects for tensor in named]
    for address in {write.storage_address for _, writes in effects for write in writes}:
        choices = [write for _, writes in effects for write in writes if write.storage_address == address]
        is_always_written = len(choices) == len(effects)
        partial = [it.written for it in choices if it.written is not None] + [Written()] * (not is_always_written)
        choices = [replace(it, written=by_each(partial) if partial else None) for it in choices]
        if not is_always_written or any(write != choices[0] for write in choices):
            # A write that is not complete widens the tensor's range, where a complete one replaces it.
            replaces = is_always_written and all(write.complete for write in choices)
            choices = [replace(it, contents=None, complete=replaces and not n) for n, it in enumerate(choices)]
        memory.apply_writes(tensors, dict.fromkeys(choices))


def _prune(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
    if (tuning := _tuning.get()) is None or tuning.tuner is not tuner:
        return _real_prune(tuner, kwargs)
    run, named = recording.current(), tuner.nargs | kwargs
    # Triton prunes once for each key. A later call with that key gets the winner, even if it would now be pruned.
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    key = (tuner, *(named.get(name) for name in tuner.keys), *dtypes)
    tuning.key, tuning.is_new_key = key, key not in run.autotune_candidates
    if tuning.is_new_key:
        run.autotune_candidates[key] = _real_prune(tuner, kwargs)
    configs = run.autotune_candidates[key]
    tuning.n_discarded = len(tuner.configs) - len(configs)
    if (winner := run.winner_so_far(key)) is not None:
        configs = [config for config in configs if str(config) == winner][:1]
    if len(configs) == 1:
        tuning.config = str(configs[0])
    elif run.all_configs:
        tuning.compiles_ahead = True
        for config in configs:
            # An error is raised again when this configuration's turn comes.
            with contextlib.suppress(Exception):
                _launch_once(tuner, tuning.arguments, config, kwargs | {"warmup": True})
        tuning.compiles_ahead = False
    return configs


def _bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    if (tuning := _tuning.get()) is None or tuning.tuner is not tuner:
        return _launch_once(tuner, args, config, kwargs)
    if tuning.winner is not None and not _is_wanted(recording.current(), str(config)):
        return _NOT_RUN
    # The winner is launched afterwards in any case, so here it need only compile.
    tuning.config, tuning.compile_only = str(config), tuning.winner is None
    n_launches, callbacks = len(tuning.deferred_writes), (kwargs.get("grid"), config.pre_hook)
    before = state_of(callbacks)
    times = _launch_once(tuner, args, config, kwargs)
    after = state_of(callbacks)
    tuning.has_leaked |= len(before) != len(after) or any(map(operator.is_not, before, after))
    if tuning.is_new_key and len(tuning.deferred_writes) > n_launches and _forget_what_repeats_change(tuning):
        _launch_once(tuner, args, config, kwargs)
    if times[0] == math.inf:
        tuning.n_discarded += 1
    else:
        tuning.timed[str(config)] = config
    tuning.config, tuning.compile_only = tuning.winner, False
    return times


def _forget_what_repeats_change(tuning: Tuning) -> bool:
    """Timing launches a configuration many times, so a counter that it advances may hold anything afterwards.

    Returns whether there is such a tensor. One in `reset_to_zero` is zeroed again by Triton's own hook.
    """
    tensors, writes = tuning.deferred_writes[-1]
    with memory.unmocked():
        restored = {
            memory.storage_address(it.untyped_storage()) for name, it in tensors if name in tuning.tuner.restore_value
        }
        read = [it.storage_address for it in writes if it.is_also_read and it.storage_address not in restored]
        changed = [Write(address, written=Written()) for address in read]
        memory.apply_writes(tensors, changed)
    return bool(changed)


def _launch_once(tuner: Any, args: tuple[Any, ...], config: Any, kwargs: dict[str, Any]) -> list[float]:
    def call_once(kernel_call: Any, quantiles: Sequence[float]) -> list[float]:
        kernel_call()
        return [1.0] * len(quantiles)

    tuner.do_bench = call_once
    return _real_bench(tuner, *args, config=config, **kwargs)


def _compile(src: Any, *args: Any, **options: Any) -> Any:
    if (tuning := tuning_of(getattr(src, "fn", None))) is not None:
        key = f"{src.hash()} {args} {options}"
        if tuning.compiles_ahead:
            tuning.compiled[key] = tuning.compilers.submit(_real_compile, src, *args, **options)
            # Triton takes this for a kernel that it has yet to compile.
            return None
        if key in tuning.compiled:
            return tuning.compiled.pop(key).result()
    return _real_compile(src, *args, **options)
