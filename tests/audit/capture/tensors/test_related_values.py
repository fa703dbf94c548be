"""Idioms whose safety rests on a relation between tensors, each with a variant that is one element off."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl


def drawn(low, high, *shape):
    return torch.randint(low, high + 1, shape, device="cuda", dtype=torch.int32)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, device="cuda", dtype=dtype)


def offsets(lengths):
    return F.pad(lengths.cumsum(0), (1, 0)).int()


@triton.jit
def pick(out, table, index, valid):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + rows, tl.load(table + tl.load(index + rows), mask=tl.load(valid + rows), other=0))


def picked(index, valid):
    pick[(len(index) // 64,)](empty(len(index)), empty(100), index, valid)


def mask_of_an_index(off):
    index = drawn(-1, 99, 2**23)
    picked(index, index >= -off)


def ignored_labels(off):
    labels = drawn(0, 99, 4, 256).masked_fill(drawn(0, 1, 4, 256) == 0, -100)
    labels = F.pad(labels, (0, 1), value=-100 + off)[:, 1:].reshape(-1)
    picked(labels, labels != -100)


@triton.jit
def copy_segments(out, source, starts, extra):
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1) + extra
    for first in range(start, end, 32):
        rows = first + tl.arange(0, 32)
        tl.store(out + rows, tl.load(source + rows, rows < end) + tl.program_id(0), rows < end)


def segments_that_overlap(off):
    starts = torch.zeros(33, dtype=torch.int32, device="cuda")
    torch.cumsum(drawn(0, 500, 32), 0, out=starts[1:])
    copy_segments[(32,)](empty(16001), empty(16001), starts, 2 * off)


def segments_through_scratch(off):
    starts, scratch = offsets(drawn(1, 500, 32)), empty(16000)
    copy_segments[(32,)](scratch, empty(16000), starts, 0)
    copy_segments[(32,)](empty(16000 - off), scratch, starts, 0)


@triton.jit
def find_request(table, starts, n, width, KIND: tl.constexpr):
    token = tl.program_id(0)
    if token < tl.load(starts + n):
        low, high = 0, n
        if KIND == "neighbours":
            while high - low > 1:
                middle = (low + high) >> 1
                if tl.load(starts + middle) <= token:
                    low = middle
                else:
                    high = middle
        elif KIND == "selects":
            while low < high:
                middle = (low + high) // 2
                is_later = tl.load(starts + middle + 1) <= token
                low, high = tl.where(is_later, middle + 1, low), tl.where(is_later, high, middle)
        else:
            for request in range(1, n):
                if tl.load(starts + request) <= token:
                    low = request
        tl.store(table + low * width + token - tl.load(starts + low), token)


def searched(kind):
    def case(off):
        find_request[(3200,)](empty(32, 100 - off, dtype=torch.int32), offsets(drawn(0, 100, 32)), 32, 100 - off, kind)

    case.__name__ = f"search_by_{kind}"
    return case


@triton.jit
def add_up_lengths(out, lengths):
    start = 0
    for earlier in range(tl.program_id(0)):
        start += tl.load(lengths + earlier)
    places = tl.arange(0, 128)
    tl.store(out + start + places, tl.program_id(0), mask=places < tl.load(lengths + tl.program_id(0)))


def sum_in_a_loop(off):
    add_up_lengths[(512,)](empty(51200 - off, dtype=torch.int32), drawn(0, 100, 512))


@triton.jit
def read_adapter(out, addresses, chosen):
    address, columns = tl.load(addresses + tl.load(chosen + tl.program_id(0))), tl.arange(0, 128)
    if address != 0:
        tl.store(out + tl.program_id(0) * 128 + columns, tl.load(address.to(tl.pointer_type(tl.float32)) + columns))


def table_of_pointers(off):
    adapters = [empty(128), empty(128 - off)]
    addresses = torch.tensor([0, *(it.data_ptr() for it in adapters)], device="cuda")
    read_adapter[(8,)](empty(1024), addresses, drawn(0, 2, 8))


IDIOMS = [mask_of_an_index, ignored_labels, segments_that_overlap, segments_through_scratch, sum_in_a_loop]
IDIOMS += [table_of_pointers, *map(searched, ("neighbours", "selects", "scan"))]


@pytest.mark.parametrize("idiom", IDIOMS, ids=lambda it: it.__name__)
def test_an_idiom_is_clean_and_its_mistake_is_a_fault(run_case, idiom):
    run_case(lambda: idiom(0), "clean")
    run_case(lambda: idiom(1), "fault")


@triton.jit
def lower(index):
    tl.store(index + tl.arange(0, 128), tl.load(index + tl.arange(0, 128)) - 1)


CHANGES = {
    "through a view": lambda index, valid: index[5:9].sub_(1),
    "of the mask": lambda index, valid: valid[7].fill_(True),
    "by a kernel": lambda index, valid: lower[(1,)](index),
    "by a new draw": lambda index, valid: index.random_(-1, 100),
    "of a byte": lambda index, valid: index.view(torch.uint8)[3].fill_(255),
    "by a sort": lambda index, valid: index.copy_(index.sort().values),
    "of the storage": lambda index, valid: index.set_(drawn(-1, 99, 128)),
    "by a cast that wraps": lambda index, valid: valid.copy_(index.to(torch.uint8) >= 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_ends_the_relation(run_case, name):
    def case():
        index = drawn(-1, 99, 128)
        valid = index >= 0
        CHANGES[name](index, valid)
        picked(index, valid)

    assert run_case(case, None).outcome in ("fault", "undecided")


@triton.jit
def overwrite_lengths(out, lengths, n):
    start = 0
    for place in range(n):
        start += tl.load(lengths + place)
        tl.store(lengths + place + 1, 1000)
        tl.debug_barrier()
    tl.store(out + start, 1)


def test_a_sum_does_not_count_on_terms_that_its_loop_overwrites(run_case):
    run = run_case(lambda: overwrite_lengths[(1,)](empty(100), drawn(0, 2, 9), 8), None)
    assert run.checks["out-of-bounds"] != "proved"


@pytest.mark.parametrize(("n_rows", "length"), [(1, 2**23), (4, 1000)])
def test_the_number_of_labels_is_certain_if_only_padding_is_ignored(run_case, n_rows, length):
    def case():
        labels = F.pad(drawn(0, 99, n_rows, length), (0, 1), value=-100)[:, 1:].reshape(-1)
        assert (labels != -100).sum().item() == n_rows * (length - 1)
        picked(labels[:64], labels[:64] != -100)

    assert not run_case(case).ending.notes
