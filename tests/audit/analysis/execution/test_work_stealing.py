"""On Blackwell a block may cancel one that has not started, and take over its coordinates."""

from tests.audit.analysis.launching import analysed, first_gap, ptx_launch, tensor

PTX = """.version 8.8
.target sm_100a
.address_size 64
.entry steal(.param .u64 out) {{
    .reg .b64 %out, %low, %high, %place;
    .reg .b128 %response;
    .reg .b32 %tile;
    .reg .pred %again;
    .shared .align 16 .b8 answer[16];
    .shared .align 8 .b8 ready[8];
    ld.param.u64 %out, [out];
    mov.u32 %tile, %ctaid.x;
work:
    mad.wide.u32 %place, %tile, 4, %out;
    st.global.u32 [%place], 1;
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [answer], [ready];
    ld.shared.v2.b64 {{%low, %high}}, [answer];
    mov.b128 %response, {{%low, %high}};
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %again, %response;
    clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %tile, %response;
    {afterwards}
    ret;
}}"""
ADDRESSES_ONLY = ("misaligned", "shared-bounds", "barrier", "race", "uninitialised")


def launch(size, afterwards="@%again bra work;"):
    return ptx_launch(PTX.format(afterwards=afterwards), 100, 1, out=tensor(size))


def test_the_cancelled_block_is_one_of_the_grid():
    assert analysed(launch(100), ADDRESSES_ONLY).verdict == "clean"
    assert analysed(launch(99), ADDRESSES_ONLY).verdict == "fault"


def test_the_coordinates_mean_nothing_if_no_block_was_cancelled():
    unguarded = "mad.wide.u32 %place, %tile, 4, %out; st.global.u32 [%place], 1;"
    assert "may leave" in first_gap(launch(100, unguarded), ADDRESSES_ONLY).reason
