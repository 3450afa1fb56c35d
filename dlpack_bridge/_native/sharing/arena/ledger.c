#define _GNU_SOURCE 1

#include "reclaim.h"

#ifdef __linux__
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC ((Word)0x0100657261687364) /* "dshare", and the version of the layout */

/* A queue sends from a thread that can only print an error. So a new block is refused while rows
 * are still left for tickets. */
#define SPARE_ROWS ((Word)512)

static Word round_up(Word size, Word unit) {
    return (size + unit - 1) / unit * unit;
}

static int make_table(Ledger *ledger) {
    Table *table = ledger->table;
    struct stat status;
    Word magic = 0;
    if (fstat(ledger->file.fd, &status) < 0) return errno;
    if (!S_ISREG(status.st_mode) || status.st_nlink) return EPROTO;
    if (pread(ledger->file.fd, &magic, sizeof magic, 0) < 0) return errno;
    if (magic) return magic == MAGIC ? 0 : EPROTO;
    int error = add_pages(&ledger->file, 0, table_bytes(FIRST_ROW));
    if (error || (error = init_table(table))) return error;
    if (getrandom(&table->token, sizeof table->token, 0) < 0) return errno;
    table->file_end = round_up(table_bytes(ROW_LIMIT), WINDOW_BYTES);
    atomic_signal_fence(memory_order_seq_cst);
    table->magic = MAGIC;
    return 0;
}

int open_ledger(Ledger *ledger, int fd, Word grace) {
    void *table = NULL;
    *ledger = (Ledger){.grace = grace};
    int error = describe_file(&ledger->file, fd);
    if (error || (error = map_file(&ledger->file, 0, table_bytes(ROW_LIMIT), &table))) {
        return error;
    }
    ledger->table = table;
    if (!(error = lock_file(&ledger->file, true))) {
        error = make_table(ledger);
        lock_file(&ledger->file, false);
    }
    if (error) close_ledger(ledger);
    return error;
}

void close_ledger(Ledger *ledger) {
    munmap(ledger->table, table_bytes(ROW_LIMIT));
}

static int grow_table(Ledger *ledger) {
    Table *table = ledger->table;
    Word count = table->backed_rows, more = 2 * SPARE_ROWS;
    if (more > ROW_LIMIT - count) more = ROW_LIMIT - count;
    if (!more) return EMLINK;
    int error = add_pages(&ledger->file, table_bytes(count), more * sizeof(Row));
    if (error) return error;
    store(table, &table->backed_rows, count + more);
    store(table, &table->spare_rows, table->spare_rows + more);
    commit(table);
    return 0;
}

/* It may reclaim, so it comes before anything is read from the table. */
static int reserve_rows(Ledger *ledger, Word count) {
    Table *table = ledger->table;
    while (table->spare_rows < count) {
        int error = grow_table(ledger);
        if (!error) continue;
        sweep(ledger);
        if (table->spare_rows >= count) break;
        if (error == ENOSPC && make_room(ledger, 2 * SPARE_ROWS * sizeof(Row))) continue;
        if (error != EMLINK || !expire_orphan(ledger)) return error;
    }
    return 0;
}

static void sweep_if_due(Ledger *ledger, Word delay) {
    if (time_now() >= ledger->table->next_sweep + delay) sweep(ledger);
}

int enrol(Ledger *ledger, Word *process, int *proof) {
    Table *table = ledger->table;
    lock_table(table);
    sweep_if_due(ledger, 0);
    int error = reserve_rows(ledger, 1);
    if (!error) {
        Row *row = new_row(table, KIND_PROCESS);
        append_to(table, PROCESSES, row);
        /* If this fails, the next sweep takes the row for that of a dead process. */
        error = open_proof(&ledger->file, index_of_row(table, row), proof);
        if (!error) *process = index_of_row(table, row);
    }
    unlock_table(table);
    return error;
}

static Row *new_claim(Table *table, Word kind, Word block, Word process) {
    Row *claim = new_row(table, kind);
    store(table, &claim->block, block);
    store(table, &claim->process, process);
    store(table, &table->rows[block].claims, table->rows[block].claims + 1);
    return claim;
}

static void give_serial(Table *table, Row *row) {
    store(table, &table->last_serial, table->last_serial + 1);
    store(table, &row->serial, table->last_serial);
}

static Grant grant_of(const Table *table, const Row *hold) {
    const Row *block = &table->rows[hold->block];
    return (Grant){.claim = index_of_row(table, hold),
                   .block = hold->block,
                   .generation = block->serial,
                   .offset = block->offset,
                   .capacity = (Word)1 << block->size_class,
                   .size = block->size};
}

/* Each window holds blocks of one class, so none lies across two. */
static Row *new_empty_block(Table *table, Word size_class) {
    Word capacity = (Word)1 << size_class, offset = table->next_offset[size_class];
    if (offset % WINDOW_BYTES == 0) {
        offset = table->file_end;
        store(table, &table->file_end, offset + round_up(capacity, WINDOW_BYTES));
    }
    store(table, &table->next_offset[size_class], offset + capacity);
    Row *block = new_row(table, KIND_BLOCK);
    store(table, &block->offset, offset);
    store(table, &block->size_class, size_class);
    store(table, &block->claims, 0);
    store(table, &block->backed, 0);
    store(table, &block->charged, 0);
    return block;
}

/* The idle block that was used last is the most likely to be in a cache. */
static Row *choose_block(Ledger *ledger, Word size_class, Word paged_size) {
    Table *table = ledger->table;
    Word idle = IDLE_BLOCKS + size_class;
    sweep_if_due(ledger, last_in(table, idle) ? SECOND : 0);
    while (!last_in(table, idle) && has_too_many_orphans(ledger) && expire_orphan(ledger)) continue;
    Row *block = last_in(table, idle);
    if (block) {
        store(table, &table->idle_bytes, table->idle_bytes - block->charged);
    } else if ((block = last_in(table, EMPTY_BLOCKS + size_class))) {
        note_refill(ledger, block, paged_size);
    } else {
        return new_empty_block(table, size_class);
    }
    take_out(table, block);
    return block;
}

static bool lock_and_make_room(Ledger *ledger, Word size) {
    lock_table(ledger->table);
    bool has_freed = make_room(ledger, size);
    unlock_table(ledger->table);
    return has_freed;
}

/* This can take seconds, so it runs without the lock. It asks first, because an attempt that fails
 * fills the file system for a moment, and a program that does not add its pages could die of that.
 */
static int back_range(Ledger *ledger, Word offset, Word size) {
    if (free_bytes_of(&ledger->file) < size) lock_and_make_room(ledger, size);
    if (free_bytes_of(&ledger->file) < size) return ENOSPC;
    int error;
    do {
        error = add_pages(&ledger->file, offset, size);
    } while (error == ENOSPC && lock_and_make_room(ledger, size));
    return error;
}

int take_block(Ledger *ledger, Word size, Grant *grant) {
    Table *table = ledger->table;
    if (size > ledger->file.capacity) return ENOSPC;
    Word paged_size = round_up(size ? size : 1, (Word)sysconf(_SC_PAGESIZE)), size_class = 0;
    while ((Word)1 << size_class < paged_size) size_class++;
    lock_table(table);
    int error = reserve_rows(ledger, SPARE_ROWS);
    if (error) {
        unlock_table(table);
        return error;
    }
    Row *block = choose_block(ledger, size_class, paged_size);
    give_serial(table, block);
    store(table, &block->size, size);
    if (block->charged < paged_size) store(table, &block->charged, paged_size);
    Row *hold = new_claim(table, KIND_HOLD, index_of_row(table, block), ledger->process);
    *grant = grant_of(table, hold);
    Word backed = block->backed, charged = block->charged;
    unlock_table(table);
    if (backed == charged) return 0;

    error = back_range(ledger, grant->offset + backed, charged - backed);
    lock_table(table);
    if (error) {
        end_claim(ledger, hold);
    } else {
        store(table, &block->backed, charged);
    }
    unlock_table(table);
    return error;
}

int issue_ticket(Ledger *ledger, const Grant *grant, Ticket *ticket) {
    Table *table = ledger->table;
    lock_table(table);
    int error = reserve_rows(ledger, 1);
    if (!error) {
        Row *claim = new_claim(table, KIND_TICKET, grant->block, ledger->process);
        give_serial(table, claim);
        append_to(table, TICKETS, claim);
        Word index = index_of_row(table, claim);
        *ticket = (Ticket){grant->block, grant->generation, index, claim->serial};
    }
    unlock_table(table);
    return error;
}

static Row *row_with_serial(Table *table, Word index, Word serial) {
    if (index < FIRST_ROW || index >= table->fresh_row) return NULL;
    return table->rows[index].serial == serial ? &table->rows[index] : NULL;
}

static bool is_in_use(Table *table, const Ticket *ticket) {
    const Row *block = row_with_serial(table, ticket->block, ticket->generation);
    return block && block->kind == KIND_BLOCK && block->claims && block->backed >= block->size;
}

static Row *unspent(Table *table, const Ticket *ticket) {
    Row *claim = row_with_serial(table, ticket->claim, ticket->serial);
    if (!claim || (claim->kind != KIND_TICKET && claim->kind != KIND_ORPHAN)) return NULL;
    return claim->block == ticket->block ? claim : NULL;
}

int redeem_ticket(Ledger *ledger, const Ticket *ticket, Grant *grant) {
    Table *table = ledger->table;
    lock_table(table);
    Row *claim = unspent(table, ticket);
    int error = claim ? 0 : reserve_rows(ledger, 1);
    if (!error && !is_in_use(table, ticket)) error = ESTALE;
    if (!error && claim) {
        take_ticket_out(table, claim);
        store(table, &claim->kind, KIND_HOLD);
        store(table, &claim->process, ledger->process);
    } else if (!error) {
        claim = new_claim(table, KIND_HOLD, ticket->block, ledger->process);
    }
    if (!error) *grant = grant_of(table, claim);
    unlock_table(table);
    return error;
}

void end_hold(Ledger *ledger, Word claim) {
    lock_table(ledger->table);
    end_claim(ledger, &ledger->table->rows[claim]);
    unlock_table(ledger->table);
}

Word bequeath(Ledger *ledger, const Grant *grant, Word heir) {
    Table *table = ledger->table;
    Word claim = NO_ROW;
    lock_table(table);
    if (heir && !reserve_rows(ledger, 1)) {
        claim = index_of_row(table, new_claim(table, KIND_HOLD, grant->block, heir));
    } else {
        Row *block = &table->rows[grant->block];
        store(table, &block->claims, block->claims + 1);
    }
    unlock_table(table);
    return claim;
}

bool is_deserted(Ledger *ledger) {
    Table *table = ledger->table;
    bool is_needed = false;
    lock_table(table);
    sweep(ledger);
    Word now = time_now();
    for (Word at = FIRST_ROW; at < table->fresh_row && !is_needed; at++) {
        const Row *row = &table->rows[at];
        is_needed = row->kind == KIND_HOLD || row->kind == KIND_TICKET ||
                    (row->kind == KIND_ORPHAN && now < row->time + ledger->grace) ||
                    (row->kind == KIND_PROCESS && at != ledger->process);
    }
    unlock_table(table);
    return !is_needed;
}

Usage usage_of(Ledger *ledger) {
    Table *table = ledger->table;
    Usage usage = {.free = free_bytes_of(&ledger->file), .capacity = ledger->file.capacity};
    lock_table(table);
    bool *is_held = calloc((size_t)table->fresh_row, sizeof *is_held);
    for (Word at = FIRST_ROW; is_held && at < table->fresh_row; at++) {
        if (table->rows[at].kind == KIND_HOLD) is_held[table->rows[at].block] = true;
    }
    for (Word at = FIRST_ROW; is_held && at < table->fresh_row; at++) {
        const Row *block = &table->rows[at];
        if (block->kind != KIND_BLOCK || !block->claims) continue;
        *(is_held[at] ? &usage.held : &usage.unread) += block->charged;
    }
    unlock_table(table);
    free(is_held);
    return usage;
}
#endif
