/* The table at the start of a shared file: its rows, their lists, and the lock on them.
 *
 * Any process may be killed at any instruction. So each word is changed through `store`, which
 * first writes its old value into an undo log, and the next process to take the lock rolls back
 * whatever was not committed. Nothing in this folder needs Python. A function that returns an int
 * gives 0 or an errno. */
#ifndef DLB_TABLE_H
#define DLB_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Word;

#define ROW_LIMIT (1 << 22)

#ifdef __linux__
#include <pthread.h>

/* A block's capacity is 2 to the power of its class. */
enum { CLASSES = 48, UNDO_LIMIT = 64 };

/* Each list is a ring through one of the first rows, with its oldest member next to that. */
enum {
    NO_ROW,
    FREE_ROWS,
    PROCESSES,
    TICKETS,
    IDLE_BLOCKS,                          /* by class: no claims, and still with their pages */
    EMPTY_BLOCKS = IDLE_BLOCKS + CLASSES, /* by class: no claims and no pages */
    FIRST_ROW = EMPTY_BLOCKS + CLASSES,
};

/* The last three are claims on a block. An orphan is a ticket whose sender has died. */
enum { KIND_FREE, KIND_PROCESS, KIND_DEAD, KIND_BLOCK, KIND_HOLD, KIND_TICKET, KIND_ORPHAN };

typedef struct {
    Word previous, next, kind;
    Word serial; /* of a ticket, or of a block's present use. None is given twice. */
    Word time;   /* when a block became idle or empty, or a ticket an orphan */
    union {
        struct {
            Word offset, size_class, size, claims;
            /* Pages come and go outside the log. It has at least `backed` bytes of them, and at
             * most `charged`. */
            Word backed, charged;
        };
        struct {
            Word block, process;
        };
    };
} Row;

typedef struct {
    Word magic, token; /* the layout's version, and a random name for this file */
    pthread_mutex_t mutex;
    Word undo_count;
    struct {
        Word at, old;
    } undo[UNDO_LIMIT];
    Word last_serial;
    Word fresh_row, backed_rows, spare_rows; /* spare: backed, and fresh or free */
    Word file_end, next_offset[CLASSES];
    Word idle_bytes, orphan_bytes;
    Word extra_idle; /* the idle bytes that a pipeline has shown to need again */
    Word next_sweep, next_expiry;
    Row rows[];
} Table;

static inline Word table_bytes(Word rows) {
    return sizeof(Table) + rows * sizeof(Row);
}

int init_table(Table *table); /* its first rows are backed, and nobody else is in it */
void lock_table(Table *table);
void unlock_table(Table *table); /* which commits */
void store(Table *table, Word *word, Word value);
void commit(Table *table);

static inline Word index_of_row(const Table *table, const Row *row) {
    return (Word)(row - table->rows);
}

/* These three give NULL past the end of the list. */
Row *next_in(Table *table, Word list, const Row *row);
Row *first_in(Table *table, Word list);
Row *last_in(Table *table, Word list);
void append_to(Table *table, Word list, Row *row);
void take_out(Table *table, Row *row);

Row *new_row(Table *table, Word kind); /* there must be a spare one */
void free_row(Table *table, Row *row); /* it is in no list */

#endif
#endif
