/* Who holds which block of one shared file.
 *
 * A block is in use while it has claims: a hold for each process that has it, and a ticket for each
 * message that is unread. Reading a message turns its ticket into a hold. A count alone would not
 * do, since a message that is read twice would spend another's claim.
 *
 * A block keeps its place in the file for good. The file is sparse, so that costs nothing: an empty
 * block has no pages, and the kernel gives those to a block of any size. */
#ifndef DLB_LEDGER_H
#define DLB_LEDGER_H

#include "file.h"

#ifdef __linux__
/* The file is mapped in windows of this size, or of one larger block. */
#define WINDOW_BYTES ((Word)16 << 20)

/* One process's access. */
typedef struct {
    SharedFile file;
    Table *table;
    Word grace;   /* the nanoseconds for which an orphan is safe */
    Word process; /* its own row, once it has enrolled */
} Ledger;

/* A hold, and its block. */
typedef struct {
    Word claim, block, generation;
    Word offset, capacity, size;
} Grant;

typedef struct {
    Word block, generation, claim, serial;
} Ticket;

/* In bytes. A block that is held does not count as unread. */
typedef struct {
    Word held, unread, free, capacity;
} Usage;

/* Makes the table if there is none. EPROTO: the file holds something else. It does not own `fd`. */
int open_ledger(Ledger *ledger, int fd, Word grace);
void close_ledger(Ledger *ledger);
/* A row for this process or its next child, and the descriptor from `open_proof`. */
int enrol(Ledger *ledger, Word *process, int *proof);

/* These need `ledger->process`. ENOSPC: the file system is full. EMLINK: the table is. */
int take_block(Ledger *ledger, Word size, Grant *grant);
int issue_ticket(Ledger *ledger, const Grant *grant, Ticket *ticket);
int redeem_ticket(Ledger *ledger, const Ticket *ticket, Grant *grant); /* ESTALE: it is too late */
void end_hold(Ledger *ledger, Word claim);
/* A hold on the same block for `heir`. If there is no heir or no room, the block is kept for as
 * long as the file lasts, and the result is NO_ROW. */
Word bequeath(Ledger *ledger, const Grant *grant, Word heir);
/* Whether this process has no claim, no other lives, and every orphan has had its time. */
bool is_deserted(Ledger *ledger);
Usage usage_of(Ledger *ledger);

/* For a ticket or an orphan, with the lock. */
static inline void take_ticket_out(Table *table, Row *ticket) {
    take_out(table, ticket);
    if (ticket->kind == KIND_ORPHAN) {
        Word charged = table->rows[ticket->block].charged;
        store(table, &table->orphan_bytes, table->orphan_bytes - charged);
    }
}
#endif

#endif
