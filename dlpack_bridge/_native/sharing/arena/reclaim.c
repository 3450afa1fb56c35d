#define _GNU_SOURCE 1

#include "reclaim.h"

#ifdef __linux__
#include <time.h>

/* Each of these is also capped at a quarter of the file system. */
#define IDLE_BYTES ((Word)64 << 20)
#define ORPHAN_BYTES ((Word)256 << 20)
/* A pipeline that needs a block again within this time is to keep it. */
#define REUSE_TIME (10 * SECOND)

Word time_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (Word)now.tv_sec * SECOND + (Word)now.tv_nsec;
}

static Word capped(const Ledger *ledger, Word size) {
    Word quarter = ledger->file.capacity / 4;
    return size < quarter ? size : quarter;
}

static Row *oldest_idle_block(Table *table) {
    Row *oldest = NULL;
    for (Word size_class = 0; size_class < CLASSES; size_class++) {
        Row *first = first_in(table, IDLE_BLOCKS + size_class);
        if (first && (!oldest || first->time < oldest->time)) oldest = first;
    }
    return oldest;
}

static bool empty_block(Ledger *ledger, Row *block) {
    Table *table = ledger->table;
    store(table, &block->backed, 0);
    commit(table);
    if (remove_pages(&ledger->file, block->offset, block->charged)) return false;
    take_out(table, block);
    append_to(table, EMPTY_BLOCKS + block->size_class, block);
    store(table, &table->idle_bytes, table->idle_bytes - block->charged);
    store(table, &block->charged, 0);
    store(table, &block->time, time_now());
    commit(table);
    return true;
}

static void trim(Ledger *ledger, Word now) {
    Table *table = ledger->table;
    Word usual = capped(ledger, IDLE_BYTES);
    while (table->idle_bytes > usual) {
        Row *oldest = oldest_idle_block(table);
        if (oldest->time + REUSE_TIME < now) {
            Word less = oldest->charged < table->extra_idle ? oldest->charged : table->extra_idle;
            store(table, &table->extra_idle, table->extra_idle - less);
        } else if (table->idle_bytes <= usual + table->extra_idle) {
            return;
        }
        if (!empty_block(ledger, oldest)) return;
    }
}

void note_refill(Ledger *ledger, const Row *block, Word size) {
    Table *table = ledger->table;
    if (time_now() < block->time + REUSE_TIME) {
        store(table, &table->extra_idle, capped(ledger, table->extra_idle + size));
    }
}

void end_claim(Ledger *ledger, Row *claim) {
    Table *table = ledger->table;
    Row *block = &table->rows[claim->block];
    if (claim->kind != KIND_HOLD) take_ticket_out(table, claim);
    free_row(table, claim);
    store(table, &block->claims, block->claims - 1);
    if (block->claims) {
        commit(table);
        return;
    }
    append_to(table, IDLE_BLOCKS + block->size_class, block);
    store(table, &table->idle_bytes, table->idle_bytes + block->charged);
    Word now = time_now();
    store(table, &block->time, now);
    commit(table);
    if (block->backed < block->charged) empty_block(ledger, block); /* it never got its pages */
    trim(ledger, now);
}

static void make_orphan(Ledger *ledger, Row *ticket, Word now) {
    Table *table = ledger->table;
    store(table, &ticket->kind, KIND_ORPHAN);
    store(table, &ticket->time, now);
    store(table, &table->orphan_bytes, table->orphan_bytes + table->rows[ticket->block].charged);
    if (now + ledger->grace < table->next_expiry) {
        store(table, &table->next_expiry, now + ledger->grace);
    }
    commit(table);
}

static void end_claims_of_the_dead(Ledger *ledger) {
    Table *table = ledger->table;
    Word now = time_now();
    for (Word at = FIRST_ROW; at < table->fresh_row; at++) {
        Row *claim = &table->rows[at];
        if (claim->kind != KIND_HOLD && claim->kind != KIND_TICKET) continue;
        if (table->rows[claim->process].kind != KIND_DEAD) continue;
        if (claim->kind == KIND_HOLD) {
            end_claim(ledger, claim);
        } else {
            make_orphan(ledger, claim, now);
        }
    }
}

void sweep(Ledger *ledger) {
    Table *table = ledger->table;
    Word start = time_now();
    bool found_dead = false;
    for (Row *each = first_in(table, PROCESSES); each; each = next_in(table, PROCESSES, each)) {
        if (each->kind == KIND_DEAD || has_died(&ledger->file, index_of_row(table, each))) {
            store(table, &each->kind, KIND_DEAD);
            commit(table);
            found_dead = true;
        }
    }
    /* The kernel searches a list for each lock, so with many processes sweeps must be rare. */
    store(table, &table->next_sweep, start + 10 * (time_now() - start));
    commit(table);
    if (!found_dead) return;
    end_claims_of_the_dead(ledger);
    for (Row *next, *each = first_in(table, PROCESSES); each; each = next) {
        next = next_in(table, PROCESSES, each);
        if (each->kind != KIND_DEAD) continue;
        take_out(table, each);
        free_row(table, each);
        commit(table);
    }
}

bool expire_orphan(Ledger *ledger) {
    Table *table = ledger->table;
    Word now = time_now(), next_expiry = UINT64_MAX;
    if (now < table->next_expiry) return false;
    for (Row *each = first_in(table, TICKETS); each; each = next_in(table, TICKETS, each)) {
        if (each->kind != KIND_ORPHAN) continue;
        Word expiry = each->time + ledger->grace;
        if (expiry <= now) {
            end_claim(ledger, each);
            return true;
        }
        if (expiry < next_expiry) next_expiry = expiry;
    }
    store(table, &table->next_expiry, next_expiry);
    commit(table);
    return false;
}

bool has_too_many_orphans(const Ledger *ledger) {
    return ledger->table->orphan_bytes > capped(ledger, ORPHAN_BYTES);
}

bool make_room(Ledger *ledger, Word size) {
    Table *table = ledger->table;
    sweep(ledger);
    /* No message is given up for a request that would fail all the same. */
    if (size > free_bytes_of(&ledger->file) + table->idle_bytes + table->orphan_bytes) return false;
    bool has_freed = false;
    do {
        Row *idle = oldest_idle_block(table);
        if (!(idle ? empty_block(ledger, idle) : expire_orphan(ledger))) break;
        has_freed = true;
    } while (free_bytes_of(&ledger->file) < size);
    return has_freed;
}
#endif
