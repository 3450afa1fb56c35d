// What must hold of a shared file's table whenever its lock is free, worked out from the rows
// alone.
#define _GNU_SOURCE 1

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "input.h"
#include "reclaim.h"

#define PAGE ((Word)sysconf(_SC_PAGESIZE))

static inline int new_file(void) {
    int fd = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
    CHECK(fd >= 0);
    return fd;
}

// Orphans expire at once, and the budgets are so small that blocks are emptied all the time.
static inline Ledger new_ledger(void) {
    Ledger ledger;
    CHECK(open_ledger(&ledger, new_file(), 0) == 0);
    ledger.file.capacity = 16 * PAGE;
    return ledger;
}

static inline Word list_for(const Row *row) {
    if (row->kind == KIND_FREE) return FREE_ROWS;
    if (row->kind == KIND_PROCESS || row->kind == KIND_DEAD) return PROCESSES;
    if (row->kind == KIND_TICKET || row->kind == KIND_ORPHAN) return TICKETS;
    if (row->kind == KIND_HOLD || row->claims) return NO_ROW;
    return (row->charged ? IDLE_BLOCKS : EMPTY_BLOCKS) + row->size_class;
}

static inline void check_lists(const Table *table) {
    const Row *rows = table->rows;
    Word listed = 0, to_be_listed = 0;
    for (Word list = FREE_ROWS; list < FIRST_ROW; list++) {
        CHECK(rows[rows[list].next].previous == list);
        for (Word at = rows[list].next; at != list; at = rows[at].next) {
            CHECK(at >= FIRST_ROW && at < table->fresh_row && ++listed <= table->fresh_row);
            CHECK(rows[rows[at].next].previous == at);
            CHECK(list_for(&rows[at]) == list);
        }
    }
    for (Word at = FIRST_ROW; at < table->fresh_row; at++) {
        to_be_listed += list_for(&rows[at]) != NO_ROW;
    }
    CHECK(listed == to_be_listed);
}

static inline void check_block(const Table *table, Word index) {
    const Row *block = &table->rows[index];
    Word claims = 0, end = block->offset + ((Word)1 << block->size_class);
    for (Word at = FIRST_ROW; at < table->fresh_row; at++) {
        const Row *other = &table->rows[at];
        claims += other->kind >= KIND_HOLD && other->block == index;
        if (other->kind == KIND_BLOCK && at != index) {
            CHECK(other->offset < block->offset || other->offset >= end);
        }
    }
    CHECK(claims == block->claims);
    CHECK(block->backed <= block->charged && block->offset + block->charged <= end);
    CHECK(block->offset >= table_bytes(ROW_LIMIT) && end <= table->file_end);
}

// Returns the number of claims.
static inline Word check_ledger(Ledger *ledger) {
    Table *table = ledger->table;
    lock_table(table);
    check_lists(table);
    Word idle = 0, orphaned = 0, claims = 0, spare = table->backed_rows - table->fresh_row;
    for (Word at = FIRST_ROW; at < table->fresh_row; at++) {
        const Row *row = &table->rows[at];
        spare += row->kind == KIND_FREE;
        if (row->kind == KIND_BLOCK) check_block(table, at);
        if (row->kind == KIND_BLOCK && !row->claims) idle += row->charged;
        if (row->kind < KIND_HOLD) continue;
        claims++;
        CHECK(table->rows[row->block].kind == KIND_BLOCK);
        if (row->kind == KIND_ORPHAN) {
            orphaned += table->rows[row->block].charged;
        } else {
            CHECK(list_for(&table->rows[row->process]) == PROCESSES);
        }
    }
    CHECK(idle == table->idle_bytes && orphaned == table->orphan_bytes);
    CHECK(spare == table->spare_rows);
    unlock_table(table);
    return claims;
}

// Once the others have died and the caller has ended its holds, no claim and no page may be left.
static inline void check_all_comes_back(Ledger *ledger) {
    lock_table(ledger->table);
    sweep(ledger);
    while (expire_orphan(ledger)) continue;
    while (make_room(ledger, 1)) continue;
    unlock_table(ledger->table);
    CHECK(check_ledger(ledger) == 0);
    off_t past_table = (off_t)table_bytes(ROW_LIMIT) + (2 << 20);  // a page may be a huge one
    CHECK(lseek(ledger->file.fd, past_table, SEEK_DATA) < 0);
    struct stat status;
    CHECK(fstat(ledger->file.fd, &status) == 0);
    CHECK((Word)status.st_blocks * 512 < table_bytes(4096) + (Word)status.st_blksize);
}
