"""Edits a kernel's C++ so that an error on any of its threads, such as a bad index, reaches Python.

An exception that leaves an OpenMP construct aborts the process.
"""

import re

# Inductor reports a division by zero through one global pointer, which threads that each run a kernel
# would overwrite. Without it the kernel throws.
_SHARED_FLAG = re.compile(r"^ *inductor_cpu_integer_div_error_flag = .*$", re.MULTILINE)
_CONSTRUCT = re.compile(r"^( *)#pragma omp (parallel|for|single)\b(?:.*collapse\((\d+)\))?")
_CATCH = "catch (...) { keep(failure); }"

HELPERS = """
static void keep(std::exception_ptr& failure) {
#pragma omp critical(functional_rl_failure)
    if (!failure) failure = std::current_exception();
}
"""


def carried_out_of_threads(source: str) -> str:
    """The kernel that Inductor wrote, which now throws only after all its threads have ended."""
    source, divides = _SHARED_FLAG.subn("", source)
    if "#pragma omp parallel" not in source or not (divides or "CHECK(" in source):
        return source
    lines = source.splitlines()
    for index, line in enumerate(source.splitlines()):
        if not (construct := _CONSTRUCT.match(line)):
            continue
        # The body of the innermost collapsed loop is the first block that may hold a statement.
        opening = [i for i in range(index, len(lines)) if lines[i].strip() == "{"][int(construct[3] or 1) - 1]
        closing = lines.index(lines[opening].replace("{", "}"), opening)
        lines[opening] += " try {"
        lines[closing] = f"}} {_CATCH} }}"
        if construct[2] == "parallel":
            lines[index] = "{ std::exception_ptr failure;\n" + line
            lines[closing] += " if (failure) std::rethrow_exception(failure); }"
    return "\n".join(lines)
