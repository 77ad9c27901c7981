/* A recorded list of calls. */
#include "vectors.h"

int lanes(void) { return LANES; }

/* Each call is a kernel's address, the count of its arguments, and those. A zero ends the list. */
void replay(const int64_t *calls)
{
    for (; calls[0]; calls += 2 + calls[1])
        ((void (*)(const void *))calls[0])(calls + 2);
}
