"""The simulator refuses what AscendCL refuses or leaves undefined. Called as a C program would."""

import math
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_int64, c_size_t, c_uint64, c_void_p, create_string_buffer

import numpy as np
import pytest
import simulator

F32, F64, I32 = 0, 11, 3
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
THREAD_LOCAL = 1


class Session:
    """A context with two streams. What it makes is released at the end."""

    def __init__(self):
        self.acl, self.cleanups = simulator.library(), []
        self.acl.aclCreateTensor.restype = c_void_p
        self.acl.aclInit(None)
        self.context = self.make("aclrtCreateContext", "aclrtDestroyContext", 0)
        self.stream, self.other = (
            self.make("aclrtCreateStream", "aclrtDestroyStream") for _ in "ab"
        )

    def make(self, create, destroy, *arguments):
        handle = c_void_p()
        assert getattr(self.acl, create)(byref(handle), *arguments) == 0
        self.cleanups.append((destroy, handle))
        return handle

    def memory(self, size=64, create="aclrtMalloc"):
        return self.make(create, "aclrtFree", c_size_t(size), 0)

    def tensor(self, dims=(4,), dtype=F32, address=None):
        lengths = (c_int64 * len(dims))(*dims)
        strides = (c_int64 * len(dims))(*(math.prod(dims[i + 1 :]) for i in range(len(dims))))
        rank, data = c_uint64(len(dims)), address or self.memory(8 * math.prod(dims))
        made = self.acl.aclCreateTensor(
            lengths, rank, dtype, strides, c_int64(0), 2, lengths, rank, data
        )
        self.cleanups.append(("aclDestroyTensor", c_void_p(made)))
        return c_void_p(made)

    def plan(self, name, *arguments):
        size, executor = c_uint64(), c_void_p()
        first = getattr(self.acl, f"aclnn{name}GetWorkspaceSize")
        return first(*arguments, byref(size), byref(executor)), executor

    def negate(self, x, out):
        status, executor = self.plan("Neg", x, out)
        return status or self.acl.aclnnNeg(None, c_uint64(0), executor, self.stream)

    def copy(self, to, source, kind, stream=None, size=16):
        sizes = (to, c_size_t(size), source, c_size_t(size), kind)
        return self.acl.aclrtMemcpyAsync(*sizes, stream) if stream else self.acl.aclrtMemcpy(*sizes)

    def read(self, address):
        values = np.zeros(4, "float32")
        assert self.copy(c_void_p(values.ctypes.data), address, TO_HOST) == 0
        return values


@pytest.fixture
def s():
    session = Session()
    yield session
    session.acl.aclrtSetCurrentContext(session.context)
    for stream in (session.stream, session.other):
        session.acl.aclrtSynchronizeStream(stream)
    for destroy, handle in reversed(session.cleanups):
        assert getattr(session.acl, destroy)(handle) == 0


def violated(text):
    (violation,) = simulator.take_violations()
    return text in violation


def test_memory_is_poisoned_and_work_waits_for_a_synchronisation(s):
    source, target, ones = s.memory(), s.memory(), np.ones(4, "float32")
    s.copy(source, c_void_p(ones.ctypes.data), TO_DEVICE)
    assert s.negate(s.tensor(address=source), s.tensor(address=target)) == 0
    assert np.isnan(s.read(target)).all()
    assert s.acl.aclrtSynchronizeStream(s.stream) == 0
    assert (s.read(target) == -1).all()


def test_contexts_are_per_thread_and_own_their_streams(s):
    with ThreadPoolExecutor(1) as thread:
        allocate = thread.submit(s.acl.aclrtMalloc, byref(c_void_p()), c_size_t(64), 0)
        assert allocate.result() == 107002
    a, b, second = s.memory(), s.memory(), c_void_p()
    s.acl.aclrtCreateContext(byref(second), 0)
    assert s.copy(a, b, ON_DEVICE, s.stream) == 107003
    assert b"another context" in s.acl.aclGetRecentErrMsg()
    assert s.acl.aclGetRecentErrMsg() is None
    s.acl.aclrtDestroyContext(second)


def test_misalignment_and_short_padding(s):
    assert s.negate(s.tensor(address=c_void_p(s.memory(256).value + 32)), s.tensor()) == 107008
    assert violated("not a multiple of 64")
    assert s.negate(s.tensor(address=s.memory(16, "aclrtMallocAlign32")), s.tensor()) != 0
    assert violated("padding")
    assert s.copy(s.memory(), create_string_buffer(4096), TO_DEVICE, s.stream) != 0
    assert len(simulator.take_violations()) == 1


def test_an_executor_is_used_once_and_a_handle_is_destroyed_once(s):
    _, executor = s.plan("Neg", s.tensor(), s.tensor())
    assert [s.acl.aclnnNeg(None, c_uint64(0), executor, s.stream) == 0 for _ in "ab"] == [
        True,
        False,
    ]
    assert violated("executor")
    s.tensor()
    _, tensor = s.cleanups.pop()
    assert [s.acl.aclDestroyTensor(tensor) == 0 for _ in "ab"] == [True, False]
    assert violated("descriptor")


def test_a_repeatable_executor_checks_its_indices(s):
    x, out = s.tensor(), s.tensor()
    _, executor = s.plan("Neg", x, out)
    s.cleanups.append(("aclDestroyAclOpExecutor", executor))
    assert s.acl.aclSetAclOpExecutorRepeatable(executor) == 0
    assert s.acl.aclSetTensorAddr(executor, c_size_t(1), out, s.memory()) == 0
    assert s.acl.aclSetTensorAddr(executor, c_size_t(0), out, s.memory()) != 0
    assert violated("not that tensor")


def test_freeing_does_not_wait_for_queued_work(s):
    x = s.memory()
    s.cleanups.pop()
    s.negate(s.tensor(address=x), s.tensor())
    assert s.acl.aclrtFree(x) == 0
    assert s.acl.aclrtSynchronizeStream(s.stream) == 507015
    assert violated("freed")


def test_dtype_rank_and_shape_limits(s):
    assert s.plan("Tanh", s.tensor(dtype=F64), s.tensor(dtype=F64))[0] == 161002
    assert s.plan("Neg", s.tensor(), s.tensor((5,)))[0] == 161002
    assert s.plan("Neg", s.tensor(), None)[0] == 161001
    assert s.plan("Matmul", *(s.tensor((1,) * 7) for _ in "xyz"), 0)[0] == 161002
    assert s.plan("Matmul", *(s.tensor((2, 2), I32) for _ in "xyz"), 0)[0] == 161002


def test_the_rules_of_capture(s):
    acl, model, a, b = s.acl, c_void_p(), s.memory(), s.memory()
    event = s.make("aclrtCreateEventExWithFlag", "aclrtDestroyEvent", 1)
    assert acl.aclmdlRICaptureBegin(None, THREAD_LOCAL) == 100000
    assert acl.aclmdlRICaptureEnd(s.stream, byref(model)) == 107029
    for forbidden, code in [
        (lambda: acl.aclrtSynchronizeStream(s.stream), 107027),
        (lambda: s.copy(a, b, ON_DEVICE), 107030),
    ]:
        assert acl.aclmdlRICaptureBegin(s.stream, THREAD_LOCAL) == 0
        assert forbidden() == code
        assert acl.aclmdlRICaptureEnd(s.stream, byref(model)) == 507903
    acl.aclmdlRICaptureBegin(s.stream, THREAD_LOCAL)
    assert acl.aclmdlRICaptureBegin(s.stream, THREAD_LOCAL) == 107027
    assert acl.aclrtRecordEvent(event, s.stream) == acl.aclrtStreamWaitEvent(s.other, event) == 0
    assert acl.aclrtSynchronizeEvent(event) == 107028
    assert acl.aclmdlRICaptureEnd(s.stream, byref(model)) == 107025


def test_a_callback_may_not_call_back(s):
    statuses = []
    callback = CFUNCTYPE(None, c_void_p)(
        lambda _: statuses.append(s.acl.aclrtSynchronizeStream(s.other))
    )
    assert s.acl.aclrtLaunchHostFunc(s.stream, callback, None) == 0
    assert s.acl.aclrtSynchronizeStream(s.stream) == 0
    assert statuses != [0]
    assert violated("from a callback")
