/* One process's view of a shared file: what it has mapped, and which blocks it holds. Any thread
 * may call these, and a forked child holds all that its parent held. */
#ifndef DLB_ARENA_H
#define DLB_ARENA_H

#include "ledger.h"

#ifdef __linux__
typedef struct Arena Arena;

/* A process has one for each block, however many users it has there. */
typedef struct {
    char *start;
    Grant grant;
    Arena *arena;
    size_t users;
    Word heirs_claim; /* during a fork */
} SharedHold;

int open_arena(int fd, Word grace, Arena **arena); /* it takes over `fd`, unless it fails */
void close_arena(Arena *arena);                    /* once its last hold has ended */
Ledger *ledger_of(Arena *arena);

/* Each of these three adds a user, for `release_hold`. */
int hold_new_block(Arena *arena, Word size, SharedHold **hold);
int hold_by_ticket(Arena *arena, const Ticket *ticket, SharedHold **hold);
SharedHold *hold_at(const void *address); /* in any arena, or NULL */
void release_hold(SharedHold *hold);
int ticket_for(SharedHold *hold, Ticket *ticket);
#endif

#endif
