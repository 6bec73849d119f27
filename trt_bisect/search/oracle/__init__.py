"""Try a subgraph on the target. Does it show the same fault: yes, no, or could not tell?"""

from trt_bisect.search.oracle.marking import Scan, first_request, scan, suspects_in, suspects_inside
from trt_bisect.search.oracle.oracle import Answer, Oracle
from trt_bisect.search.oracle.pinning import own_errors
from trt_bisect.search.oracle.trials import Request, Trial, Trials, judged
from trt_bisect.search.oracle.unfused import Unfused, unfused_in
