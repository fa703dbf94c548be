"""The constants of a launch: special registers, parameters and the addresses of variables."""

import math
import re

from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.derived import Elements
from kernellib.audit.analysis.symbolic.expression import ZERO, Expr, constant, make, symbol, table, trailing_zeros
from kernellib.audit.analysis.symbolic.logic import all_of, is_zero, less, nonnegative, select
from kernellib.audit.analysis.symbolic.sizes import as_expression
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.ranges.launches import VaryingParameter
from kernellib.audit.model.records import Launch, Storage, TensorArgument, TensorMap
from kernellib.audit.ptx.isa import LIBDEVICE_TABLES
from kernellib.audit.ptx.syntax import Function, Module, PtxError, Variable

WARP_SIZE = 32
DYNAMIC_SHARED_MEMORY = "dynamic shared memory"
# Parameters and shared and local variables each get this many bytes of their state space.
SLOT_BYTES = 1 << 20
# Above the addresses that capture invents.
_MODULE_VARIABLES = 1 << 58
_WINDOWS = {"shared": 1 << 59, "local": 1 << 60, "param": 3 << 59, "const": 1 << 61}


def pointer_to(tensor: TensorArgument) -> Expr:
    """An atom and not a constant, so that an address shows which tensor it derives from."""
    return make(
        "pointer", (), tensor.address, tensor.address, _ByIdentity(tensor), zeros=trailing_zeros(tensor.address)
    )


def window(space: str) -> Expr:
    """Where a state space other than global starts among generic addresses."""
    return make("pointer", (), _WINDOWS[space], _WINDOWS[space], space, zeros=trailing_zeros(_WINDOWS[space]))


def _shared_array(variable: Variable, address: int, dynamic_bytes: int) -> TensorArgument:
    nbytes = variable.nbytes or dynamic_bytes
    name = _source_name(variable.name) if variable.nbytes else DYNAMIC_SHARED_MEMORY
    storage = Storage(address, nbytes, alignment=variable.alignment)
    return TensorArgument(name, storage, address, "bytes", 1, (nbytes,), (1,))


def _source_name(symbol_: str) -> str:
    """C++ mangles the array `part` of the function `f` as `_ZZ1f...E4part`."""
    endings = re.finditer(r"(?=E(\d+)(\w+))", symbol_) if symbol_.startswith("_ZZ") else ()
    names = [(it[2][: int(it[1])], it[2][int(it[1]) :]) for it in endings if int(it[1]) <= len(it[2])]
    return next((name for name, rest in names if re.fullmatch(r"(_\d+)?", rest)), symbol_)


def _choice(address: Expr) -> tuple[Expr, Expr, Expr] | None:
    """Compilers choose between two arguments by choosing between their addresses."""
    atom, coefficient = address.terms[-1]
    rest = address - atom.expr * coefficient
    if atom.op == "select":
        return atom.args[0], rest + atom.args[1] * coefficient, rest + atom.args[2] * coefficient
    if (atom.low, atom.high) in ((0, 1), (-1, 0)):
        return nonnegative(atom.expr - atom.high), rest + atom.high * coefficient, rest + atom.low * coefficient
    return None


class _ByIdentity:
    """Hashing a tensor would hash its contents."""

    def __init__(self, tensor: TensorArgument) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.tensor is self.tensor

    def __str__(self) -> str:
        return self.tensor.name


class LaunchConstants:
    def __init__(self, launch: Launch, module: Module, kernel: Function) -> None:
        if len(launch.parameters) != len(kernel.parameters):
            raise PtxError(
                f"{kernel.name} declares {len(kernel.parameters)} parameters, "
                f"but the launch passes {len(launch.parameters)}"
            )
        self._launch, self._declared = launch, kernel.parameters
        self.tensors = launch.tensors
        self.n_threads = math.prod(launch.block)
        self.warps_may_diverge = launch.launcher != "triton"
        self.has_clusters = math.prod(launch.cluster) > 1
        # The shared memory that Triton's compiler manages is trusted.
        self.checks_shared_memory = not launch.compiler_manages_shared_memory
        self.thread = table(range(self.n_threads))
        self._grid = tuple(map(as_expression, launch.grid))
        self.programs = tuple(
            symbol(f"program.{axis}", 0, size.high - 1).expr if size.high > 1 else ZERO
            for axis, size in zip("xyz", self._grid, strict=True)
        )
        # True unless the grid depends on a searched size, or the launch on a count.
        self.is_launched = all_of(map(less, self.programs, self._grid))
        if launch.count is not None:
            values, number = launch.count
            is_read = is_zero(Elements(launch.tensors).at(values, ZERO) - as_expression(number))
            self.is_launched = all_of([self.is_launched, is_read])
        self.special_registers = self._special_registers()
        self.names: dict[str, Expr] = {}
        # By their addresses. All the arrays of unknown size are the launch's dynamic shared memory.
        self.shared_arrays: dict[int, TensorArgument] = {}
        dynamic = None
        # A header may declare hundreds of variables, and the high bits of a shared address name a block of the cluster.
        for i, variable in enumerate(sorted(module.variables.values(), key=lambda it: it.space != "shared")):
            self.names[variable.name] = constant(address := (i + 1) * SLOT_BYTES)
            if variable.space == "shared":
                if not variable.nbytes:
                    address = dynamic = dynamic or address
                self.names[variable.name] = constant(address)
                self.shared_arrays.setdefault(address, _shared_array(variable, address, launch.shared_bytes))
            elif variable.space in ("global", "const") and LIBDEVICE_TABLES.get(variable.name) == variable.nbytes:
                self.names[variable.name] += window("const")
            elif variable.space in ("global", "const"):
                storage = Storage(_MODULE_VARIABLES + (i << 40), variable.nbytes)
                tensor = TensorArgument(variable.name, storage, storage.address, "bytes", 1, (variable.nbytes,), (1,))
                self.names[variable.name] = pointer_to(tensor)
        self._first_parameter = len(module.variables) + 1
        for i, parameter in enumerate(kernel.parameters):
            self.names[parameter.name] = constant((self._first_parameter + i) * SLOT_BYTES)

    def _special_registers(self) -> dict[str, Expr]:
        launch, threads = self._launch, range(self.n_threads)
        registers = {"%laneid": table([thread % WARP_SIZE for thread in threads])}
        for i, axis in enumerate("xyz"):
            stride = math.prod(launch.block[:i])
            registers[f"%tid.{axis}"] = table([thread // stride % launch.block[i] for thread in threads])
            registers[f"%ntid.{axis}"] = constant(launch.block[i])
            registers[f"%ctaid.{axis}"] = self.programs[i]
            registers[f"%nctaid.{axis}"] = self._grid[i]
        registers.update(self._cluster_registers())
        return registers

    def _cluster_registers(self) -> dict[str, Expr]:
        cluster, rank, registers = self._launch.cluster, ZERO, {}
        for i, axis in enumerate("xyz"):
            registers[f"%clusterid.{axis}"] = divide(self.programs[i], cluster[i])
            registers[f"%nclusterid.{axis}"] = divide(self._grid[i], cluster[i])
            registers[f"%cluster_ctaid.{axis}"] = modulo(self.programs[i], cluster[i])
            registers[f"%cluster_nctaid.{axis}"] = constant(cluster[i])
            rank += modulo(self.programs[i], cluster[i]) * math.prod(cluster[:i])
        return registers | {"%cluster_ctarank": rank, "%cluster_nctarank": constant(math.prod(cluster))}

    def parameter(self, address: Expr, word: Word) -> Expr | None:
        """What `ld.param` reads, or None if the address is not inside one of the kernel's parameters."""
        if not address.is_constant and (choice := _choice(address)):
            chosen, otherwise = self.parameter(choice[1], word), self.parameter(choice[2], word)
            return chosen and otherwise and select(choice[0], chosen, otherwise)
        slot, offset = divmod(address.constant, SLOT_BYTES)
        index = slot - self._first_parameter
        if not address.is_constant or not 0 <= index < len(self._launch.parameters):
            return None
        if isinstance(parameter := self._launch.parameters[index], VaryingParameter):
            return as_expression(parameter.number) if offset == 0 else None
        data = self._launch.parameters[index][offset : offset + word.bits // 8]
        if len(data) * 8 != word.bits:
            return None
        if offset == 0 and not self._declared[index].is_array:
            # Loading the low part of a number is how it is narrowed, so the whole number is what was meant.
            data = self._launch.parameters[index]
        value = int.from_bytes(data, "little", signed=word.signed)
        tensor = self._tensor_at(value, self._launch.parameter_names[index]) if word.bits == 64 else None
        return constant(value) if tensor is None else pointer_to(tensor) + (value - tensor.address)

    def tensor_map(self, address: Expr) -> TensorMap | None:
        places = {(self._first_parameter + it.parameter) * SLOT_BYTES: it for it in self._launch.tensor_maps}
        return places.get(address.constant) if address.is_constant else None

    def _tensor_at(self, address: int, name: str) -> TensorArgument | None:
        candidates = [
            tensor
            for tensor in self._launch.tensors
            if tensor.address == address or 0 <= address - tensor.storage.address <= tensor.storage.nbytes
        ]
        best = max(candidates, key=lambda tensor: (tensor.name == name, tensor.address == address), default=None)
        # An empty tensor's address may be 0, which is also an ordinary number.
        return best if best is not None and (address != 0 or best.name == name) else None
