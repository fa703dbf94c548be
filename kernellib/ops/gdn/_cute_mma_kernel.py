"""Up to four tokens at once on tensor cores, for a bf16 state, when the state after each token is not stored.

Token by token, four tokens cost 16 multiply-adds an element, and the kernel is no longer bound by memory. But a
token only ever needs the sums S.k and S.q, and those follow from the first state and the products between the
vectors. So a warp takes 16 rows of S and, with X = (k0, q0, k1, q1, k2, q2, k3, q3):

    1. multiplies S X^T and X X^T. All of these are bf16 as they stand, so the products are exact;
    2. runs the recurrence on those few numbers, which gives each output and a weight w for each row and token;
    3. adds the outer products of w and k to the decayed S. w is split into two bf16 terms, which keep 16 bits.

In `mma.sync`, thread 4 * group + member holds rows `group` and `group + 8`. A dot product does not depend on the order
of its columns, so each thread passes its 16-byte loads on as they are. It ends up with the sums for token `member`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint32, const_expr, range_constexpr

from kernellib.ops._launch.cute_launch import inline_ptx
from kernellib.ops.gdn._cute_common import (
    HEAD_SIZE,
    WARP,
    find_slots,
    gates,
    inverse_norm,
    skipped_output,
    wait_for_previous_kernel,
)

MAX_TOKENS = 4
# A thread's share of 128 bf16 columns: four 16-byte vectors, or 16 registers.
WORDS = 16


@dataclass(frozen=True)
class GdnDecodeMma:
    normalise: bool
    write_back: bool
    index_bits: int
    early_launch: bool
    rows: ClassVar[int] = 16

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
        mTokenSlots: None,
        mSteps: None,
        mOutput: cute.Tensor,
        scale: Float32,
        stream: Any,
    ) -> None:
        self.kernel((mQ, mK, mV, mA, mB, mALog, mDtBias), mPool, mReadSlots, mWriteSlots, mOutput, scale).launch(
            grid=(mV.shape[0] * mV.shape[2] * (HEAD_SIZE // self.rows), 1, 1),
            block=(WARP, 1, 1),
            stream=stream,
            use_pdl=self.early_launch,
        )

    @cute.kernel
    def kernel(
        self,
        inputs: tuple[cute.Tensor, ...],
        mPool: cute.Tensor,
        mReadSlots: cute.Tensor | None,
        mWriteSlots: cute.Tensor | None,
        mOutput: cute.Tensor,
        scale: Float32,
    ) -> None:
        mQ, mK, mV, mA, mB, mALog, mDtBias = inputs
        _, n_tokens, heads, _ = mOutput.shape
        tiles = HEAD_SIZE // self.rows
        block, thread = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.thread_idx()[0])
        request, head = Int32(block // (heads * tiles)), Int32(block // tiles % heads)
        group, member = Int32(thread // 4), Int32(thread % 4)
        row = Int32(block % tiles * self.rows) + group
        if const_expr(self.early_launch):
            wait_for_previous_kernel()
        Index = Int64 if const_expr(self.index_bits == 64) else Int32
        read_slot, write_slot, live = find_slots(mPool, mReadSlots, mWriteSlots, request, Index)

        # Threads past the last token read it again, and are then left out of the recurrence.
        token, vector_token = cutlass.min(member, n_tokens - 1), cutlass.min(group // 2, n_tokens - 1)
        key_head = head // (heads // mK.shape[2])
        rX = cute.make_rmem_tensor((8, 4), BFloat16)
        # Choose the address and load once. With a load on each side of a branch, one would wait for the other.
        k_at, q_at = (mX[request, vector_token, key_head, None].iterator.toint() for mX in (mK, mQ))
        x_at = cute.make_ptr(BFloat16, k_at if group % 2 == 0 else q_at, mK.memspace, assumed_align=16)
        cute.autovec_copy(thread_columns(cute.make_tensor(x_at, HEAD_SIZE), member), rX)
        v = [mV[request, token, head, row + 8 * half].to(Float32) for half in range(2)]
        a, b = mA[request, token, head].to(Float32), mB[request, token, head].to(Float32)
        a_log, dt_bias = mALog[head], mDtBias[head].to(Float32)
        rS = cute.make_rmem_tensor((8, 4, 2), BFloat16)
        if live:
            for half in range_constexpr(2):
                gRow = mPool[read_slot, head, row + 8 * half, None]
                cute.autovec_copy(thread_columns(gRow, member), rS[None, None, half])

        alpha, beta = gates(a, b, a_log, dt_bias)
        xWords, sWords = cute.recast_tensor(rX, Int32), cute.recast_tensor(rS, Int32)
        gram, sums = times_vectors(xWords, 0, xWords), times_vectors(sWords, WORDS, xWords)
        outputs, weights, decay = self.recur(sums, gram, v, alpha, beta, member, n_tokens)
        if member < n_tokens:
            for half in range_constexpr(2):
                output = scale * outputs[half] if live else skipped_output(read_slot)
                mOutput[request, member, head, row + 8 * half] = output.to(mOutput.element_type)

        if const_expr(self.write_back):  # noqa: SIM102 (this test is made at compile time)
            if live & (write_slot >= 0):
                add_outer_products(sWords, decay, weights, xWords)
                for half in range_constexpr(2):
                    gRow = mPool[write_slot, head, row + 8 * half, None]
                    cute.autovec_copy(rS[None, None, half], thread_columns(gRow, member))

    @cute.jit
    def recur(
        self, sums: Any, gram: Any, v: Any, alpha: Float32, beta: Float32, member: Int32, n_tokens: Int32
    ) -> tuple[list[Float32], list[Float32], Float32]:
        """Returns the outputs of token `member` for two rows, its k's weights in the last state, and S's decay."""
        shuffle = cute.arch.shuffle_sync
        k_factor, q_factor = Float32(1.0), Float32(1.0)
        if const_expr(self.normalise):
            k_factor = inverse_norm(shuffle(gram[0], 9 * member))
            q_factor = inverse_norm(shuffle(gram[1], 9 * member + 4))
        first_of_group = cute.arch.lane_idx() - member
        s_dot_k, s_dot_q = [sums[0], sums[2]], [sums[1], sums[3]]
        weights, decay = [Float32(0.0), Float32(0.0)], Float32(1.0)
        for step in range_constexpr(MAX_TOKENS):
            step_alpha = shuffle(alpha, step) if step < n_tokens else Float32(1.0)
            step_k_dot_k, step_k_dot_q = shuffle(gram[0], 8 * step + member), shuffle(gram[1], 8 * step + member)
            decay *= step_alpha
            for half in range_constexpr(2):
                decayed = step_alpha * s_dot_k[half]
                weight = shuffle(k_factor * beta * (v[half] - k_factor * decayed), first_of_group + step)
                s_dot_k[half] = decayed + weight * step_k_dot_k
                s_dot_q[half] = step_alpha * s_dot_q[half] + weight * step_k_dot_q if step <= member else s_dot_q[half]
                weights[half] = weight if (step == member) & (step < n_tokens) else step_alpha * weights[half]
        return [q_factor * s_dot_q[0], q_factor * s_dot_q[1]], weights, decay


def thread_columns(gRow: cute.Tensor, member: Int32) -> cute.Tensor:
    start = gRow.iterator + cute.assume(member * 8, divby=8)
    return cute.make_tensor(start, cute.make_layout((8, 4), stride=(1, 32)))


def times_vectors(rows: cute.Tensor, second_row_at: int, xWords: cute.Tensor) -> list[Float32]:
    """A thread's two rows times the k and the q of token `member`: [first.k, first.q, second.k, second.q]."""
    sums = [Float32(0.0)] * 4
    for word in range(0, WORDS, 2):
        left = [rows[start + word + step] for step in (0, 1) for start in (0, second_row_at)]
        sums = inline_ptx(
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};",
            [Float32] * 4,
            *left,
            xWords[word],
            xWords[word + 1],
            *sums,
        )
    return sums


def add_outer_products(sWords: cute.Tensor, decay: Float32, weights: list[Float32], xWords: cute.Tensor) -> None:
    terms = [pack(weight, weight - weight.to(BFloat16).to(Float32)) for weight in weights]
    for word in range(WORDS):
        # After the transpose, a register holds one column of a token's k and q. prmt copies k over q, so that both
        # terms of the weight are multiplied by k.
        (keys,) = inline_ptx(
            "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1; prmt.b32 $0, $0, 0, 0x1010;", [Int32], xWords[word]
        )
        decayed = [decay * value for start in (0, WORDS) for value in unpack(sWords[start + word])]
        updated = inline_ptx(
            "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};",
            [Float32] * 4,
            *terms,
            keys,
            *decayed,
        )
        sWords[word], sWords[WORDS + word] = pack(*updated[:2]), pack(*updated[2:])


def pack(low: Float32, high: Float32) -> Int32:
    return inline_ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", [Int32], low, high)[0]


def unpack(word: Int32) -> list[Float32]:
    return inline_ptx(
        "{.reg .b32 w; mov.b32 w, $2; shl.b32 $0, w, 16; and.b32 $1, w, 0xffff0000;}", [Float32] * 2, word
    )
