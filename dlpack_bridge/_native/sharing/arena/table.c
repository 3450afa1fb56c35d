/* The lock, the undo log and the lists. */
#define _GNU_SOURCE 1

#include "table.h"

#ifdef __linux__
#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

/* A test kills the process at each of these points in turn. */
#ifdef DLB_CRASH_POINTS
void crash_point(const Table *table);
#else
#define crash_point(table) (void)0
#endif

/* A killed process loses no store that it has made, so only the compiler could reorder them. */
static void keep_order(const Table *table) {
    (void)table;
    atomic_signal_fence(memory_order_seq_cst);
    crash_point(table);
}

int init_table(Table *table) {
    memset(table, 0, table_bytes(FIRST_ROW));
    for (Word list = 0; list < FIRST_ROW; list++) {
        table->rows[list].previous = table->rows[list].next = list;
    }
    table->fresh_row = table->backed_rows = FIRST_ROW;
    pthread_mutexattr_t attributes;
    int error = pthread_mutexattr_init(&attributes);
    if (error) return error;
    error = pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    if (!error) error = pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    if (!error) error = pthread_mutex_init(&table->mutex, &attributes);
    pthread_mutexattr_destroy(&attributes);
    return error;
}

void store(Table *table, Word *word, Word value) {
    table->undo[table->undo_count].at = (Word)(word - (Word *)table);
    table->undo[table->undo_count].old = *word;
    keep_order(table);
    table->undo_count++;
    keep_order(table);
    *word = value;
}

void commit(Table *table) {
    keep_order(table);
    table->undo_count = 0;
    keep_order(table);
}

/* If this process is killed too, the next does it all again. */
static void roll_back(Table *table) {
    for (Word at = table->undo_count; at-- > 0;) {
        ((Word *)table)[table->undo[at].at] = table->undo[at].old;
        keep_order(table);
    }
    commit(table);
}

void lock_table(Table *table) {
    int outcome = pthread_mutex_trylock(&table->mutex);
    /* A waiter that is killed as it wakes can take the only wake-up with it, so none waits long. */
    while (outcome == EBUSY || outcome == ETIMEDOUT) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec++;
        outcome = pthread_mutex_timedlock(&table->mutex, &until);
    }
    if (outcome == EOWNERDEAD) {
        pthread_mutex_consistent(&table->mutex);
        roll_back(table);
    }
}

void unlock_table(Table *table) {
    commit(table);
    pthread_mutex_unlock(&table->mutex);
}

Row *next_in(Table *table, Word list, const Row *row) {
    return row->next == list ? NULL : &table->rows[row->next];
}

Row *first_in(Table *table, Word list) {
    return next_in(table, list, &table->rows[list]);
}

Row *last_in(Table *table, Word list) {
    Word last = table->rows[list].previous;
    return last == list ? NULL : &table->rows[last];
}

void append_to(Table *table, Word list, Row *row) {
    Row *head = &table->rows[list];
    store(table, &row->previous, head->previous);
    store(table, &row->next, list);
    store(table, &table->rows[head->previous].next, index_of_row(table, row));
    store(table, &head->previous, index_of_row(table, row));
}

void take_out(Table *table, Row *row) {
    store(table, &table->rows[row->previous].next, row->next);
    store(table, &table->rows[row->next].previous, row->previous);
}

Row *new_row(Table *table, Word kind) {
    Row *row = last_in(table, FREE_ROWS);
    if (row) {
        take_out(table, row);
    } else {
        row = &table->rows[table->fresh_row];
        store(table, &table->fresh_row, table->fresh_row + 1);
    }
    store(table, &table->spare_rows, table->spare_rows - 1);
    store(table, &row->kind, kind);
    return row;
}

void free_row(Table *table, Row *row) {
    store(table, &row->kind, KIND_FREE);
    append_to(table, FREE_ROWS, row);
    store(table, &table->spare_rows, table->spare_rows + 1);
}
#endif
