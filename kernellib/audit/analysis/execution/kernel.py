"""Execute a whole launch."""

from kernellib.audit.analysis.execution import narrow_words
from kernellib.audit.analysis.execution.control import run_body
from kernellib.audit.analysis.execution.parameters import LaunchConstants
from kernellib.audit.analysis.execution.paths import EVERYWHERE, Edge
from kernellib.audit.analysis.execution.results import Execution, Obstacle
from kernellib.audit.analysis.execution.state import Options, State
from kernellib.audit.analysis.symbolic import words
from kernellib.audit.analysis.symbolic.expression import TRUE
from kernellib.audit.analysis.symbolic.sizes import SizeFacts
from kernellib.audit.model.ranges.launches import RangedLaunch
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx import isa, parse
from kernellib.audit.ptx.flow import control_flow
from kernellib.audit.ptx.inlining import inline_calls
from kernellib.audit.ptx.instrumenting import instrumented
from kernellib.audit.ptx.slicing import address_slice
from kernellib.audit.ptx.triton_ir import causes_in


def execute(launch: Launch, options: Options, deadline: float) -> Execution:
    """Must run inside an `expression_pool`. Raises `TimeoutError` after the deadline."""
    module = parse(launch.ptx)
    kernel = inline_calls(module, module.entry(launch.entry or launch.kernel))
    facts = SizeFacts(launch) if isinstance(launch, RangedLaunch) else {}
    constants = LaunchConstants(launch, module, kernel)
    if options.instrumented:
        constants.checks_shared_memory |= options.for_uses
        shared, marks_all = constants.checks_shared_memory, options.for_uses
        kernel = instrumented(kernel, constants.n_threads, shared=shared, every_instruction=marks_all)
    flow = control_flow(kernel)
    slice_ = address_slice(flow, options.followed_stores, options.follows_floats)
    state = State(module, constants, flow, slice_, options, deadline)
    state.result.facts = facts
    state.causes = causes_in(launch.ttir) if launch.ttir else None
    if problem := isa.unsupported_directive(module, kernel):
        state.result.obstacles.append(Obstacle(None, TRUE, problem, may_write=True))
    words.take_intended_wraps()
    words.take_viewed_widths()
    run_body(state, flow.body, Edge(EVERYWHERE, {}), constants.is_launched)
    state.result.reread = state.global_memory.reread
    state.result.folded_away = narrow_words.folded_away(state)
    if options.followed_stores:
        # A wrap in a value that is only stored is no fault, so it needs no excuse.
        steering = {it for block in address_slice(flow).instructions.values() for it in block}
        state.result.excuses = [it for it in state.result.excuses if it.instruction in steering]
    return state.result
