import resource

from lensvllm.engine.worker.compiled_taps.frame_stack import in_a_large_chunk

CALLS = 1000


def page_faults_of_calls(depth):
    if depth:
        return page_faults_of_calls(depth - 1)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(CALLS):
        (lambda *many: [*many, *many, *many])(1)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_no_depth_has_python_map_memory_for_each_call():
    assert max(in_a_large_chunk(page_faults_of_calls, depth) for depth in range(400)) < CALLS / 10
