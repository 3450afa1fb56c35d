#define _GNU_SOURCE 1

#include "arena.h"

#ifdef __linux__
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    void *start; /* NULL until a block in it is held. It then stays, for the next. */
    Word size;
    size_t holds;
} Window;

struct Arena {
    Arena *next;
    Ledger ledger;
    void *proof;
    bool is_closed;
    size_t holds;
    Window *windows; /* by their offset in the file */
    size_t window_count;
    Word heir; /* during a fork: the child's row, or NO_ROW */
    int heirs_proof;
};

/* It guards all that is in this file, and is taken before a table's lock. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Arena *arenas;
static void *holds; /* a search tree, by address */

static int compare_holds(const void *first, const void *second) {
    const SharedHold *a = first, *b = second;
    if ((uintptr_t)a->start + a->grant.capacity <= (uintptr_t)b->start) return -1;
    return (uintptr_t)b->start + b->grant.capacity <= (uintptr_t)a->start;
}

static SharedHold *add_user(const void *address) {
    SharedHold key = {.start = (char *)address, .grant.capacity = 1};
    SharedHold **found = tfind(&key, &holds, compare_holds);
    if (found) (*found)->users++;
    return found ? *found : NULL;
}

static void bequeath_hold(const void *node, VISIT visit, int depth) {
    (void)depth;
    SharedHold *hold = *(SharedHold *const *)node;
    if (visit != postorder && visit != leaf) return;
    hold->heirs_claim = bequeath(&hold->arena->ledger, &hold->grant, hold->arena->heir);
}

static void inherit_hold(const void *node, VISIT visit, int depth) {
    (void)visit, (void)depth;
    SharedHold *hold = *(SharedHold *const *)node;
    hold->grant.claim = hold->heirs_claim;
}

/* The parent enters the child's holds, since it may drop its own before the child first runs. */
static void before_fork(void) {
    pthread_mutex_lock(&mutex);
    for (Arena *arena = arenas; arena; arena = arena->next) {
        arena->heir = NO_ROW;
        if (arena->holds) enrol(&arena->ledger, &arena->heir, &arena->heirs_proof);
    }
    twalk(holds, bequeath_hold);
}

static void after_fork_in_parent(void) {
    for (Arena *arena = arenas; arena; arena = arena->next) {
        if (arena->heir) close(arena->heirs_proof);
    }
    pthread_mutex_unlock(&mutex);
}

static void after_fork_in_child(void) {
    for (Arena *arena = arenas; arena; arena = arena->next) {
        arena->ledger.process = arena->heir;
        arena->proof = arena->heir ? keep_proof(arena->heirs_proof) : NULL;
    }
    twalk(holds, inherit_hold);
    pthread_mutex_unlock(&mutex);
}

static int fork_handlers_error;

static void add_fork_handlers(void) {
    fork_handlers_error = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

int open_arena(int fd, Word grace, Arena **opened) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_fork_handlers);
    if (fork_handlers_error) return fork_handlers_error;
    Arena *arena = calloc(1, sizeof *arena);
    if (!arena) return ENOMEM;
    pthread_mutex_lock(&mutex);
    int error = open_ledger(&arena->ledger, fd, grace);
    if (error) {
        free(arena);
    } else {
        arena->next = arenas;
        *opened = arenas = arena;
    }
    pthread_mutex_unlock(&mutex);
    return error;
}

Ledger *ledger_of(Arena *arena) {
    return &arena->ledger;
}

static void unmap_unused_windows(Arena *arena) {
    for (size_t at = 0; at < arena->window_count; at++) {
        Window *window = &arena->windows[at];
        if (!window->start || window->holds) continue;
        munmap(window->start, (size_t)window->size);
        window->start = NULL;
    }
}

static void free_if_unused(Arena *arena) {
    if (!arena->is_closed || arena->holds) return;
    Arena **link = &arenas;
    while (*link != arena) link = &(*link)->next;
    *link = arena->next;
    unmap_unused_windows(arena);
    drop_proof(arena->proof);
    close_ledger(&arena->ledger);
    if (is_still_open(&arena->ledger.file)) close(arena->ledger.file.fd);
    free(arena->windows);
    free(arena);
}

void close_arena(Arena *arena) {
    pthread_mutex_lock(&mutex);
    arena->is_closed = true;
    free_if_unused(arena);
    pthread_mutex_unlock(&mutex);
}

/* A process enrols on first use, so a child that holds nothing costs nothing. */
static int enrol_once(Arena *arena) {
    int error = 0, proof = -1;
    pthread_mutex_lock(&mutex);
    if (!arena->ledger.process &&
        !(error = enrol(&arena->ledger, &arena->ledger.process, &proof))) {
        arena->proof = keep_proof(proof);
    }
    pthread_mutex_unlock(&mutex);
    return error;
}

static Window *window_of(Arena *arena, const Grant *grant) {
    return &arena->windows[grant->offset / WINDOW_BYTES];
}

static int map_window(Arena *arena, const Grant *grant) {
    size_t count = arena->window_count, at = (size_t)(grant->offset / WINDOW_BYTES);
    if (at >= count) {
        Window *more = realloc(arena->windows, 2 * at * sizeof *more);
        if (!more) return ENOMEM;
        memset(more + count, 0, (2 * at - count) * sizeof *more);
        arena->windows = more;
        arena->window_count = 2 * at;
    }
    Window *window = window_of(arena, grant);
    if (window->start) return 0;
    window->size = grant->capacity < WINDOW_BYTES ? WINDOW_BYTES : grant->capacity;
    int error = map_file(&arena->ledger.file, at * WINDOW_BYTES, window->size, &window->start);
    if (error != ENOMEM) return error;
    unmap_unused_windows(arena);
    return map_file(&arena->ledger.file, at * WINDOW_BYTES, window->size, &window->start);
}

static SharedHold *new_hold(Arena *arena, const Grant *grant, char *start) {
    SharedHold *hold = malloc(sizeof *hold);
    if (!hold) return NULL;
    *hold = (SharedHold){.start = start, .grant = *grant, .arena = arena, .users = 1};
    if (!tsearch(hold, &holds, compare_holds)) {
        free(hold);
        return NULL;
    }
    window_of(arena, grant)->holds++;
    arena->holds++;
    return hold;
}

/* The grant's claim ends if this fails, or if the process has one on that block already. */
static int use_grant(Arena *arena, const Grant *grant, SharedHold **hold) {
    pthread_mutex_lock(&mutex);
    int error = map_window(arena, grant);
    if (!error) {
        char *start = (char *)window_of(arena, grant)->start + grant->offset % WINDOW_BYTES;
        if (!(*hold = add_user(start)) && !(*hold = new_hold(arena, grant, start))) error = ENOMEM;
    }
    if (error || (*hold)->grant.claim != grant->claim) end_hold(&arena->ledger, grant->claim);
    pthread_mutex_unlock(&mutex);
    return error;
}

int hold_new_block(Arena *arena, Word size, SharedHold **hold) {
    Grant grant = {0};
    int error = enrol_once(arena);
    if (!error) error = take_block(&arena->ledger, size, &grant);
    return error ? error : use_grant(arena, &grant, hold);
}

int hold_by_ticket(Arena *arena, const Ticket *ticket, SharedHold **hold) {
    Grant grant = {0};
    int error = enrol_once(arena);
    if (!error) error = redeem_ticket(&arena->ledger, ticket, &grant);
    return error ? error : use_grant(arena, &grant, hold);
}

SharedHold *hold_at(const void *address) {
    pthread_mutex_lock(&mutex);
    SharedHold *hold = add_user(address);
    pthread_mutex_unlock(&mutex);
    return hold;
}

void release_hold(SharedHold *hold) {
    pthread_mutex_lock(&mutex);
    if (--hold->users == 0) {
        Arena *arena = hold->arena;
        tdelete(hold, &holds, compare_holds);
        if (hold->grant.claim) end_hold(&arena->ledger, hold->grant.claim);
        window_of(arena, &hold->grant)->holds--;
        arena->holds--;
        free(hold);
        free_if_unused(arena);
    }
    pthread_mutex_unlock(&mutex);
}

int ticket_for(SharedHold *hold, Ticket *ticket) {
    int error = enrol_once(hold->arena);
    return error ? error : issue_ticket(&hold->arena->ledger, &hold->grant, ticket);
}
#endif
