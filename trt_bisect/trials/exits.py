"""Say how a process ended. It may have run on another system than this one."""

# Failures are compared with their numbers masked, so each status needs words of its own.
# The module `signal` would not do: on Windows it lacks the signals of a board that runs Linux.
_ON_LINUX = {
    1: "Hangup (SIGHUP)",
    2: "Interrupt (SIGINT)",
    3: "Quit (SIGQUIT)",
    4: "Illegal instruction (SIGILL)",
    5: "Trace/breakpoint trap (SIGTRAP)",
    6: "Aborted (SIGABRT)",
    7: "Bus error (SIGBUS)",
    8: "Floating point exception (SIGFPE)",
    9: "Killed (SIGKILL)",
    11: "Segmentation fault (SIGSEGV)",
    13: "Broken pipe (SIGPIPE)",
    14: "Alarm clock (SIGALRM)",
    15: "Terminated (SIGTERM)",
    24: "CPU time limit exceeded (SIGXCPU)",
    25: "File size limit exceeded (SIGXFSZ)",
}
_ON_WINDOWS = {
    0x80000002: "Misaligned data (STATUS_DATATYPE_MISALIGNMENT)",
    0x80000003: "Breakpoint (STATUS_BREAKPOINT)",
    0xC0000005: "Access violation (STATUS_ACCESS_VIOLATION)",
    0xC0000006: "A mapped file could not be read (STATUS_IN_PAGE_ERROR)",
    0xC0000008: "Invalid handle (STATUS_INVALID_HANDLE)",
    0xC0000017: "Out of memory (STATUS_NO_MEMORY)",
    0xC000001D: "Illegal instruction (STATUS_ILLEGAL_INSTRUCTION)",
    0xC000008E: "Floating-point division by zero (STATUS_FLOAT_DIVIDE_BY_ZERO)",
    0xC0000090: "Invalid floating-point operation (STATUS_FLOAT_INVALID_OPERATION)",
    0xC0000094: "Integer division by zero (STATUS_INTEGER_DIVIDE_BY_ZERO)",
    0xC0000095: "Integer overflow (STATUS_INTEGER_OVERFLOW)",
    0xC0000096: "Privileged instruction (STATUS_PRIVILEGED_INSTRUCTION)",
    0xC00000FD: "Stack overflow (STATUS_STACK_OVERFLOW)",
    0xC000012D: "Out of memory (STATUS_COMMITMENT_LIMIT)",
    0xC0000135: "A DLL is missing (STATUS_DLL_NOT_FOUND)",
    0xC0000139: "A DLL lacks a function (STATUS_ENTRYPOINT_NOT_FOUND)",
    0xC000013A: "Interrupt (STATUS_CONTROL_C_EXIT)",
    0xC0000142: "A DLL could not start (STATUS_DLL_INIT_FAILED)",
    0xC0000374: "Heap corruption (STATUS_HEAP_CORRUPTION)",
    0xC0000409: "Aborted (STATUS_STACK_BUFFER_OVERRUN)",  # abort() ends so too.
    0xC0000417: "Invalid argument to the C runtime (STATUS_INVALID_CRUNTIME_PARAMETER)",
    0xC0000420: "Failed assertion (STATUS_ASSERTION_FAILURE)",
    0xC06D007E: "A DLL that is loaded late is missing (ERROR_MOD_NOT_FOUND)",
    0xE06D7363: "Uncaught C++ exception",
}
_LARGEST_PLAIN = 0xFFFF


def describe_exit(status: int) -> str:
    """Put a `returncode` into words. A signal is negative, and a crash on Windows is large."""
    if status > _LARGEST_PLAIN:
        return _ON_WINDOWS.get(status, f"the process exited with status 0x{status:08X}")
    if status >= 0:
        return f"the process exited with status {status}"
    return _ON_LINUX.get(-status, f"signal {-status}")
