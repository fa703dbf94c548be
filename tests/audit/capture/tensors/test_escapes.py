"""Memory that other code can reach is not trusted, and merely looking at an address changes nothing."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import torch

from tests.audit.kernels import cloned, gathered

# Stands for a precompiled launcher, which may write through its argument.
foreign = int


def zeros(device="cuda", n=8):
    return torch.zeros(n, dtype=torch.int64, device=device)


def drawn():
    return torch.randint(10, (8,))


def output():
    return cloned(torch.empty(8, dtype=torch.int64, device="cuda")).cpu()


def after(make, change):
    def case():
        index = make()
        change(index)
        gathered(index.cuda(), 10)

    return case


def keeps_the_address(index):
    address = index.data_ptr()
    assert address % 16 == 0
    index.zero_()
    foreign(address)


def edits_after_a_new_draw(index):
    array = index.numpy()
    index.random_(10)
    array[3] = 99


def edits_through_a_sparse_tensor(index):
    torch.sparse_coo_tensor(torch.arange(8)[None], index, (8,), check_invariants=False).mul_(100)


def draws_into_a_buffer():
    buffer = bytearray(64)
    index = torch.frombuffer(buffer, dtype=torch.int64).random_(10)
    buffer[0] = 99
    gathered(index.cuda(), 10)


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)


def reads_a_staging_buffer():
    staging = zeros("cpu")
    array = staging.numpy()
    staging.copy_(output())
    print(array[0])


UNTRUSTED = {
    "an address": after(zeros, lambda x: foreign(x.data_ptr())),
    "an address that is kept": after(zeros, keeps_the_address),
    "the address of a view": after(zeros, lambda x: foreign(x[4:].data_ptr() + 8)),
    "the address of a storage": after(zeros, lambda x: foreign(x.untyped_storage().data_ptr())),
    "a filled storage": after(zeros, lambda x: x.untyped_storage().fill_(1)),
    "a byte of a storage": after(zeros, lambda x: x.untyped_storage().__setitem__(1, 1)),
    "a copied storage": after(zeros, lambda x: x.untyped_storage().copy_((zeros() + 99).untyped_storage())),
    "ctypes on the cpu": after(drawn, lambda x: ctypes.memset(x.data_ptr(), 1, 2)),
    "dlpack on the cpu": after(drawn, lambda x: torch.from_dlpack(x.__dlpack__()).fill_(99)),
    "a large array": after(lambda: zeros("cpu", 2**21 + 1), lambda x: x.numpy().__setitem__(0, 99)),
    "an array that is kept": after(drawn, edits_after_a_new_draw),
    "a buffer": draws_into_a_buffer,
    "apply": after(drawn, lambda x: x.apply_(lambda value: 99)),
    "a sparse tensor": after(drawn, edits_through_a_sparse_tensor),
    "an output read by dlpack": lambda: np.from_dlpack(output()),
    "an output read by ctypes": lambda: ctypes.string_at(output().data_ptr(), 8),
    "an output read as a storage": lambda: bytes(output().untyped_storage()),
    "an output in a staging buffer": reads_a_staging_buffer,
    "an output that was saved": lambda: gathered(saved_and_loaded(output()).cuda(), 10),
    "an output that was pickled": lambda: gathered(pickle.loads(pickle.dumps(output())).cuda(), 10),
    "an output that was copied": lambda: gathered(copy.deepcopy(output()).cuda(), 10),
    "an output made sparse": lambda: gathered(output().to_sparse().to_dense().cuda(), 10),
}


@pytest.mark.parametrize("name", UNTRUSTED)
def test_exported_memory_is_not_proved(run_case, name):
    assert run_case(UNTRUSTED[name], None).outcome in ("undecided", "fault")


def checks_its_alignment(index):
    address = index.data_ptr()
    assert address % 16 == 0
    assert not address & 7


HARMLESS = {
    "alignment": after(zeros, lambda x: x.data_ptr() % 16),
    "alignment of a variable": after(zeros, checks_its_alignment),
    "aliasing": after(zeros, lambda x: x.data_ptr() == x.contiguous().data_ptr()),
    "aliasing of storages": after(zeros, lambda x: x.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()),
    "the size of a storage": after(zeros, lambda x: x.untyped_storage().nbytes()),
    "an array of a copy": after(zeros, lambda x: x.cpu().numpy().fill(99)),
    "real bytes": after(lambda: zeros("cpu") + 99, lambda x: ctypes.memset(x.data_ptr(), 0, 64)),
    "a deep copy": lambda: gathered(copy.deepcopy(drawn().cuda()), 10),
    "a saved output": after(zeros, lambda x: saved_and_loaded(output())),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_contents_stay_known_where_nothing_else_can_write_them(run_case, name):
    run_case(HARMLESS[name])


def test_real_bytes_are_read_again(run_case):
    run_case(after(lambda: zeros("cpu"), lambda x: x.numpy().__setitem__(0, 10)), "fault")
