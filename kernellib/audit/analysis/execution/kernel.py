"""Execute a whole launch."""

from kernellib.audit.analysis.execution.control import run_body
from kernellib.audit.analysis.execution.parameters import LaunchConstants
from kernellib.audit.analysis.execution.paths import EVERYWHERE, Edge
from kernellib.audit.analysis.execution.results import Execution
from kernellib.audit.analysis.execution.state import Options, State
from kernellib.audit.analysis.symbolic.expression import TRUE
from kernellib.audit.ptx import parse
from kernellib.audit.ptx.flow import control_flow
from kernellib.audit.ptx.inlining import inline_calls
from kernellib.audit.ptx.slicing import address_slice
from kernellib.audit.records import Launch


def execute(launch: Launch, options: Options, deadline: float) -> Execution:
    """Must run inside an `expression_pool`. Raises `TimeoutError` after the deadline."""
    module = parse(launch.ptx)
    kernel = inline_calls(module, module.entry(launch.entry or launch.kernel))
    flow = control_flow(kernel)
    slice_ = address_slice(flow, options.followed_stores)
    state = State(module, LaunchConstants(launch, module, kernel), slice_, options, deadline)
    run_body(state, flow.body, Edge(EVERYWHERE, {}), TRUE)
    state.result.reread = state.global_memory.reread
    return state.result
