// For ThreadSanitizer. It cannot follow processes, so first threads stand for them, and share one
// mapping. Then the threads are those of one process. A block that is reused too early is a race
// too.
#include "ledger_checks.h"

#include <errno.h>

#include "arena.h"

enum { THREADS = 4, STEPS = 20000, MAILBOXES = 8 };

typedef struct {
    pthread_mutex_t mutex;
    Ticket ticket;
} Mailbox;

// Each has its own lock, so that they order few of the threads' steps.
static Mailbox mailboxes[MAILBOXES];
static Ledger first_ledger;
static char *file_start;
static Arena *arena;

static Word draw(Word *state, Word bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % bound;
}

static Ticket swap(Word *state, Ticket ticket) {
    Mailbox *mailbox = &mailboxes[draw(state, MAILBOXES)];
    pthread_mutex_lock(&mailbox->mutex);
    Ticket found = mailbox->ticket;
    mailbox->ticket = ticket;
    pthread_mutex_unlock(&mailbox->mutex);
    return found;
}

static void fill(char *start, const Grant *grant) {
    for (Word at = 0; at < grant->size; at += PAGE) *(Word *)(start + at) = grant->generation;
}

static void check_contents(const char *start, const Ticket *ticket, const Grant *grant) {
    for (Word at = 0; at < grant->size; at += PAGE) {
        CHECK(*(const Word *)(start + at) == ticket->generation);
    }
}

static void *as_a_process(void *seed) {
    Word state = (Word)(uintptr_t)seed, received = 0;
    Ledger ledger = first_ledger;
    int proof;
    CHECK(enrol(&ledger, &ledger.process, &proof) == 0);
    for (int step = 0; step < STEPS; step++) {
        Grant grant;
        Ticket ticket;
        CHECK(take_block(&ledger, (1 + draw(&state, 6)) * PAGE, &grant) == 0);
        fill(file_start + grant.offset, &grant);
        CHECK(issue_ticket(&ledger, &grant, &ticket) == 0);
        ticket = swap(&state, ticket);
        if (draw(&state, 50)) {
            end_hold(&ledger, grant.claim);
        } else {  // it dies with that hold, and another takes its place
            close(proof);
            CHECK(enrol(&ledger, &ledger.process, &proof) == 0);
        }
        for (Word reads = 1 + draw(&state, 2); reads > 0; reads--) {
            int error = redeem_ticket(&ledger, &ticket, &grant);
            CHECK(!error || error == ESTALE);
            if (error) continue;
            check_contents(file_start + grant.offset, &ticket, &grant);
            end_hold(&ledger, grant.claim);
            received++;
        }
    }
    CHECK(received > STEPS / 2);
    close(proof);
    return NULL;
}

static void *as_a_thread(void *seed) {
    Word state = (Word)(uintptr_t)seed;
    for (int step = 0; step < STEPS; step++) {
        SharedHold *own, *received;
        Ticket ticket;
        CHECK(hold_new_block(arena, (1 + draw(&state, 6)) * PAGE, &own) == 0);
        fill(own->start, &own->grant);
        CHECK(ticket_for(own, &ticket) == 0);
        ticket = swap(&state, ticket);
        CHECK(hold_at(own->start + 1) == own);
        release_hold(own);
        release_hold(own);
        if (!ticket.serial) continue;
        CHECK(hold_by_ticket(arena, &ticket, &received) == 0);
        check_contents(received->start, &ticket, &received->grant);
        release_hold(received);
    }
    return NULL;
}

static void run_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    for (int at = 0; at < MAILBOXES; at++) mailboxes[at].ticket = (Ticket){0};
    for (uintptr_t at = 0; at < THREADS; at++) {
        CHECK(pthread_create(&threads[at], NULL, work, (void *)at) == 0);
    }
    for (int at = 0; at < THREADS; at++) CHECK(pthread_join(threads[at], NULL) == 0);
}

int main(void) {
    for (int at = 0; at < MAILBOXES; at++) pthread_mutex_init(&mailboxes[at].mutex, NULL);
    void *start;
    first_ledger = new_ledger();
    CHECK(map_file(&first_ledger.file, 0, (Word)1 << 30, &start) == 0);
    file_start = start;
    run_threads(as_a_process);
    check_ledger(&first_ledger);
    check_all_comes_back(&first_ledger);

    CHECK(open_arena(new_file(), 0, &arena) == 0);
    run_threads(as_a_thread);
    CHECK(check_ledger(ledger_of(arena)) == MAILBOXES);
    close_arena(arena);
    printf(" no races,");
    return 0;
}
