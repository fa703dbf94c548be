"""The gated delta rule in CuTe DSL, token by token.

A block keeps some rows of one head's state in registers for all the tokens, so the state is read once and written
once, 16 bytes a thread. While those reads are in flight, each warp prepares one token (norms and gates) in shared
memory. A row needs only two sums, and both are over the old state S, so neither waits for the other:

    u = beta * (v - alpha * S.k)        output = alpha * S.q + u * (k.q)        S = alpha * S + u * k
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr

from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.gdn._cute_common import (
    HEAD_SIZE,
    NAN,
    WARP,
    Indices,
    Inputs,
    clamp,
    find_slots,
    gates,
    inverse_norm,
    skipped_output,
    slot_in_column,
    wait_for_previous_kernel,
)

# A prepared token in shared memory: k, q, v, then alpha, beta and k.q.
K_AT, Q_AT, V_AT, ALPHA_AT, BETA_AT, KQ_AT, TOKEN_FLOATS = 0, 128, 256, 384, 385, 386, 388


@dataclass(frozen=True)
class Tile:
    warps: int
    row_threads: int  # The number of threads that share one row.
    thread_rows: int  # The number of rows that each thread has a share of.

    @property
    def rows(self) -> int:
        return self.warps * WARP // self.row_threads * self.thread_rows


@dataclass(frozen=True)
class GdnDecode:
    tile: Tile
    normalise: bool
    write_back: bool
    first_slot: int
    index_bits: int
    # Programmatic dependent launch: blocks are placed while the previous kernel finishes, and then wait for it.
    early_launch: bool

    @property
    def rows(self) -> int:
        return self.tile.rows

    @cute.jit
    def __call__(
        self,
        mQ: cute.Tensor,
        mK: cute.Tensor,
        mV: cute.Tensor,
        mA: cute.Tensor,
        mB: cute.Tensor,
        mALog: cute.Tensor,
        mDtBias: cute.Tensor,
        mPool: cute.Tensor,
        mReadSlots: cute.Tensor | None,
        mWriteSlots: cute.Tensor | None,
        mTokenSlots: cute.Tensor | None,
        mSteps: cute.Tensor | None,
        mOutput: cute.Tensor,
        mStepRows: cute.Tensor | None,
        mStarts: cute.Tensor | None,
        mAccepted: cute.Tensor | None,
        scale: Float32,
        stream: Any,
    ) -> None:
        indices = Indices(mReadSlots, mWriteSlots, mTokenSlots, mStepRows, mStarts, mAccepted)
        requests = mV.shape[0] if const_expr(mStarts is None) else indices.mStarts.shape[0] - 1
        self.kernel(Inputs(mQ, mK, mV, mA, mB, mALog, mDtBias), mPool, indices, mSteps, mOutput, scale).launch(
            grid=(requests * mV.shape[2] * (HEAD_SIZE // self.tile.rows), 1, 1),
            block=(self.tile.warps * WARP, 1, 1),
            smem=self.tile.warps * TOKEN_FLOATS * 4,
            stream=stream,
            use_pdl=self.early_launch,
        )

    @cute.kernel
    def kernel(
        self,
        inputs: Inputs,
        mPool: cute.Tensor,
        indices: Indices,
        mSteps: cute.Tensor | None,
        mOutput: cute.Tensor,
        scale: Float32,
    ) -> None:
        tile = self.tile
        Index = Int64 if const_expr(self.index_bits == 64) else Int32
        _, n_tokens, heads, _ = mOutput.shape
        tiles = HEAD_SIZE // tile.rows
        block = cutlass.Uint32(cute.arch.block_idx()[0])
        thread = cutlass.Uint32(cute.arch.thread_idx()[0])
        request, head = Int32(block // (heads * tiles)), Int32(block // tiles % heads)
        warp = cute.arch.make_warp_uniform(Int32(thread // WARP))
        warp_thread, row_thread = Int32(thread % WARP), Int32(thread % tile.row_threads)
        first_row = Int32(block % tiles * tile.rows + thread // tile.row_threads * tile.thread_rows)
        vector = VECTOR_BYTES * 8 // mPool.element_type.width
        sTokens = cute.make_tensor(
            cute.arch.get_dyn_smem(Float32, alignment=VECTOR_BYTES),
            cute.make_layout((tile.warps, TOKEN_FLOATS), stride=(TOKEN_FLOATS, 1)),
        )
        if const_expr(self.early_launch):
            wait_for_previous_kernel()

        read_slot, write_slot, live = find_slots(mPool, indices, request, self.first_slot, Index)
        batch_row, start, length = find_tokens(indices.mStarts, request, n_tokens)
        live &= length > 0
        # The token is read while the slot's index is still on its way. A warp with no token of its own reads the
        # last one again, because a branch here would make the reads wait for each other.
        rToken = cute.make_rmem_tensor((4, 4), Float32)
        fetch_token(inputs, batch_row, cutlass.min(start + warp, n_tokens - 1), head, warp_thread, rToken)
        tSgS = self.thread_tile(mPool[read_slot, head, None, None], first_row, row_thread)
        tSrStored = cute.make_rmem_tensor(tSgS.shape, mPool.element_type)
        if live:
            cute.autovec_copy(tSgS, tSrStored)
        self.prepare_token(rToken, sTokens[warp, None], warp_thread, scale, vector)

        if live:
            cute.arch.sync_threads()
            tSrS = cute.make_rmem_tensor(tSgS.shape, Float32)
            tSrS.store(tSrStored.load().to(Float32))

            for step in cutlass.range(length, unroll=1):
                if (step > 0) & (step % tile.warps == 0):
                    cute.arch.sync_threads()
                    if step + warp < length:
                        fetch_token(inputs, batch_row, start + step + warp, head, warp_thread, rToken)
                        self.prepare_token(rToken, sTokens[warp, None], warp_thread, scale, vector)
                    cute.arch.sync_threads()
                output = self.advance(tSrS, sTokens[step % tile.warps, None], first_row, row_thread)
                if const_expr(mSteps is not None or indices.mTokenSlots is not None):
                    gStates, index, first = self.find_keeper(mPool, indices, mSteps, request, step, Index)
                    if index >= gStates.shape[0]:
                        output = Float32(NAN)
                    elif index >= first:
                        self.store_state(tSrS, gStates[index, head, None, None], first_row, row_thread)
                if row_thread < tile.thread_rows:
                    mOutput[batch_row, start + step, head, first_row + row_thread] = output.to(mOutput.element_type)

            if const_expr(self.write_back):  # noqa: SIM102 (this test is made at compile time)
                if write_slot >= self.first_slot:
                    self.store_state(tSrS, mPool[write_slot, head, None, None], first_row, row_thread)
        elif row_thread < tile.thread_rows:
            filler = skipped_output(read_slot, self.first_slot)
            for step in cutlass.range(length, unroll=1):
                mOutput[batch_row, start + step, head, first_row + row_thread] = filler.to(mOutput.element_type)
        if const_expr(indices.mStarts is not None):  # noqa: SIM102 (this test is made at compile time)
            # The tokens after the last request's pad the batch, and that request's blocks give them their zeros.
            if (request == indices.mStarts.shape[0] - 2) & (row_thread < tile.thread_rows):
                for spare in cutlass.range(start + length, n_tokens, unroll=1):
                    mOutput[0, spare, head, first_row + row_thread] = mOutput.element_type(0.0)

    def find_keeper(
        self, mPool: cute.Tensor, indices: Indices, mSteps: cute.Tensor | None, request: Int32, step: Int32, Index: Any
    ) -> tuple[cute.Tensor, Any, int]:
        """The states among which a token's state is kept, its index there, and the first index that is not padding."""
        if mSteps is None:
            return mPool, slot_in_column(indices.mTokenSlots, request, Int64(step)), self.first_slot
        row = request if indices.mStepRows is None else indices.mStepRows[request]
        return mSteps[None, step, None, None, None], Index(row), 0

    def thread_tile(self, gHead: cute.Tensor, first_row: Int32, row_thread: Int32) -> cute.Tensor:
        """A thread's (element, vector, row) view of a [V, K] state. A row's threads take neighbouring vectors."""
        vector = VECTOR_BYTES * 8 // gHead.element_type.width
        span = vector * self.tile.row_threads
        start = gHead[first_row, None].iterator + cute.assume(row_thread * vector, divby=vector)
        shape = (vector, HEAD_SIZE // span, self.tile.thread_rows)
        return cute.make_tensor(start, cute.make_layout(shape, stride=(1, span, gHead.stride[0])))

    def store_state(self, tSrS: cute.Tensor, gHead: cute.Tensor, first_row: Int32, row_thread: Int32) -> None:
        tSrStored = cute.make_rmem_tensor(tSrS.shape, gHead.element_type)
        tSrStored.store(tSrS.load().to(gHead.element_type))
        cute.autovec_copy(tSrStored, self.thread_tile(gHead, first_row, row_thread))

    @cute.jit
    def prepare_token(
        self, rToken: cute.Tensor, sToken: cute.Tensor, warp_thread: Int32, scale: Float32, vector: cutlass.Constexpr
    ) -> None:
        k, q = rToken[None, 0].load(), rToken[None, 1].load()
        k_factor, q_factor = Float32(1.0), scale
        if const_expr(self.normalise):
            k_factor = inverse_norm(thread_sum(dot(k, k), WARP))
            q_factor *= inverse_norm(thread_sum(dot(q, q), WARP))
        # Columns are stored in the order in which a row's threads read them, four floats each. That avoids bank
        # conflicts in shared memory.
        threads = self.tile.row_threads
        span = vector * threads
        order = cute.make_layout((4, vector // 4, threads, HEAD_SIZE // span), stride=(1, 4 * threads, 4, span))
        for part in range_constexpr(4):
            column = part * WARP + warp_thread
            sToken[K_AT + order(column)] = k[part] * k_factor
            sToken[Q_AT + order(column)] = q[part] * q_factor
            sToken[V_AT + column] = rToken[part, 2]
        alpha, beta = gates(rToken[0, 3], rToken[1, 3], rToken[2, 3], rToken[3, 3])
        k_dot_q = thread_sum(dot(k, q), WARP) * k_factor * q_factor
        if warp_thread == 0:
            sToken[ALPHA_AT], sToken[BETA_AT], sToken[KQ_AT] = alpha, beta, k_dot_q

    @cute.jit
    def advance(self, tSrS: cute.Tensor, sToken: cute.Tensor, first_row: Int32, row_thread: Int32) -> Float32:
        """Apply one token to a thread's rows. Returns the output of row `first_row + row_thread`, if it has one."""
        threads = self.tile.row_threads
        columns = HEAD_SIZE // threads
        mine = cute.make_layout((4, columns // 4), stride=(1, 4 * threads))
        rK, rQ = cute.make_rmem_tensor(mine.shape, Float32), cute.make_rmem_tensor(mine.shape, Float32)
        start = sToken.iterator + cute.assume(row_thread * 4, divby=4)
        cute.autovec_copy(cute.make_tensor(start + K_AT, mine), rK)
        cute.autovec_copy(cute.make_tensor(start + Q_AT, mine), rQ)
        alpha, beta, k_dot_q = sToken[ALPHA_AT], sToken[BETA_AT], sToken[KQ_AT]
        output = Float32(0.0)
        for row in range_constexpr(self.tile.thread_rows):
            rRow = tSrS[None, None, row]
            s_dot_k, s_dot_q = thread_sum(dot(rRow, rK), threads), thread_sum(dot(rRow, rQ), threads)
            correction = beta * (sToken[V_AT + first_row + row] - alpha * s_dot_k)
            for column in range_constexpr(columns):
                rRow[column] = alpha * rRow[column] + correction * rK[column]
            output = alpha * s_dot_q + correction * k_dot_q if row_thread == row else output
        return output


def find_tokens(mStarts: cute.Tensor | None, request: Int32, n_tokens: Any) -> tuple[Any, Any, Any]:
    """A request's row of the batch, its first token there, and its length. A ragged batch has only row 0."""
    if mStarts is None:
        return request, 0, n_tokens
    start, end = (clamp(mStarts[request + step], n_tokens) for step in (0, 1))
    return 0, start, end - start


def fetch_token(
    inputs: Inputs, request: Int32, token: Int32, head: Int32, warp_thread: Int32, rToken: cute.Tensor
) -> None:
    """Start a warp's reads of one token: columns 0 to 2 of `rToken` get k, q and v, and column 3 the gates' inputs."""
    mQ, mK, mV, mA, mB, mALog, mDtBias = inputs
    key_head = head // (mV.shape[2] // mK.shape[2])
    vectors = (mK[request, token, key_head, None], mQ[request, token, key_head, None], mV[request, token, head, None])
    gate_inputs = (mA[request, token, head], mB[request, token, head], mALog[head], mDtBias[head])
    for part in range(4):
        for position, gVector in enumerate(vectors):
            rToken[part, position] = gVector[part * WARP + warp_thread].to(Float32)
        rToken[part, 3] = gate_inputs[part].to(Float32)


def dot(left: Any, right: Any) -> Float32:
    total = left[0] * right[0]
    for position in range(1, cute.size(left.shape)):
        total += left[position] * right[position]
    return total


def thread_sum(value: Float32, threads: int) -> Float32:
    return cute.arch.warp_reduction_sum(value, threads_in_group=threads)
