/* A recorded list of calls. */
#include "vectors.h"

int lanes(void) { return LANES; }

_Thread_local int out_of_memory;

/* Whether a kernel has run out of memory since this was last asked. */
int ran_out_of_memory(void)
{
    int answer = out_of_memory;
    out_of_memory = 0;
    return answer;
}

/* Each call is a kernel's address, the count of its arguments, and those. A zero ends the list. */
void replay(const int64_t *calls)
{
    for (; calls[0] && !out_of_memory; calls += 2 + calls[1])
        ((void (*)(const void *))calls[0])(calls + 2);
}
