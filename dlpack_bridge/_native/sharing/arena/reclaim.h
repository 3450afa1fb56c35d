/* Getting memory back: from ended claims, idle blocks, dead processes and lost messages. The caller
 * has the lock and no change of its own under way, since each of these may commit. */
#ifndef DLB_RECLAIM_H
#define DLB_RECLAIM_H

#include "ledger.h"

#ifdef __linux__
#define SECOND ((Word)1000 * 1000 * 1000)
Word time_now(void);

/* Ends a hold, a ticket or an orphan. */
void end_claim(Ledger *ledger, Row *claim);
/* Before an empty block gets pages again. */
void note_refill(Ledger *ledger, const Row *block, Word size);
/* Ends the holds of dead processes, and makes orphans of their tickets. */
void sweep(Ledger *ledger);
/* Ends the oldest orphan. False if none has had its time. */
bool expire_orphan(Ledger *ledger);
bool has_too_many_orphans(const Ledger *ledger);
/* Frees pages until the file system has `size` bytes. False if it freed none. */
bool make_room(Ledger *ledger, Word size);
#endif

#endif
