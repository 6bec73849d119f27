"""Control experiments: would other nodes have done as well as the one about to be blamed?"""

from trt_bisect.search.confirm.set_up import doubt_about_set_up
from trt_bisect.search.oracle.trials import Answer
from trt_bisect.search.reduce.cuts import Narrowing
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subgraph.cutter import Subgraph

# A time-out that needs more nodes than this is more likely a slow build than a hang.
_LARGEST_HANG = 4


def rule_out_blind_blame(search: Narrowing, found: Diagnosis) -> None:
    """Withdraw or move the blame if the fault is not about that node."""
    assert found.repeats
    fault, size = search.fault, len(search.cutter.main_nodes(search.nodes))
    if found.repeats.failed == 1 < found.repeats.total:
        found.doubt = "It failed once and never again, which is too seldom to trace to a node."
    elif search.named_node() is not None:
        return
    elif search.hangs and size > _LARGEST_HANG:
        found.doubt = "No small part of it is slow. The time-out may just be too short."
    elif fault and size > 1 and fault.is_out_of_memory:
        found.doubt = "It runs out of memory, which no one node does alone."
    elif fault and not search.finished:
        found.doubt = "The failure needs more nodes than could be tested one by one."
    elif doubt := doubt_about_set_up(search):
        found.blames_setup, found.doubt = True, doubt
    elif fault and size > 1 and found.culprit is not None:
        _try_stand_ins(search, found)
    if found.doubt:
        found.culprit = None


def _try_stand_ins(search: Narrowing, found: Diagnosis) -> None:
    """If an Identity can take the last node's place, the failure lies in an earlier one."""
    cutter = search.cutter
    real = cutter.real_nodes(search.nodes)
    for node in sorted(real, key=lambda index: (index != found.culprit, -index)):
        rest = cutter.close(set(real) - {node})
        answer = Answer.UNKNOWN
        if node not in rest:
            answer, _ = search.problem.check(Subgraph(rest, padded=True), search.fault)
        if answer is not Answer.SAME and node == found.culprit:
            return
        if answer is Answer.CLEAR:
            found.culprit = node
            return
    found.doubt = "Other nodes in their place fail too, so it is not about any one of them."
