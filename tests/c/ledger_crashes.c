// Kills a process at every point of every operation on the ledger, and then a second one while it
// rolls the first one's changes back. Each time, the survivor must find a sound table.
#include "ledger_checks.h"

#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static long points_left = -1;

void crash_point(const Table *table) {
    CHECK(table->undo_count < UNDO_LIMIT);
    if (points_left-- == 0) raise(SIGKILL);
}

static int join(Ledger *ledger) {
    int proof;
    CHECK(enrol(ledger, &ledger->process, &proof) == 0);
    return proof;
}

static Grant take(Ledger *ledger, Word pages) {
    Grant grant;
    CHECK(take_block(ledger, pages * PAGE, &grant) == 0);
    return grant;
}

// It stands for two processes in turn, so that the second sweeps up after the first.
static void do_everything(Ledger *ledger, const Ticket *message) {
    int proof = join(ledger);
    Grant received, again, kept = take(ledger, 1);
    Ticket ticket, lost;
    CHECK(redeem_ticket(ledger, message, &received) == 0);
    CHECK(redeem_ticket(ledger, message, &again) == 0);
    end_hold(ledger, again.claim);
    CHECK(issue_ticket(ledger, &kept, &ticket) == 0);
    CHECK(bequeath(ledger, &kept, ledger->process) != NO_ROW);
    for (Word pages = 3; pages <= 6; pages++) {  // these grow a block, empty it, and refill it
        end_hold(ledger, take(ledger, pages).claim);
    }
    Grant large = take(ledger, 7);
    CHECK(issue_ticket(ledger, &large, &lost) == 0);
    close(proof);

    join(ledger);
    lock_table(ledger->table);
    sweep(ledger);
    unlock_table(ledger->table);
    CHECK(redeem_ticket(ledger, &ticket, &kept) == 0);
    take(ledger, 8);
    CHECK(redeem_ticket(ledger, &lost, &large) == ESTALE);
}

// Whether it was killed.
static bool run_child(Ledger *ledger, const Ticket *message, long points) {
    pid_t child = fork();
    if (child == 0) {
        points_left = points;
        if (message) {
            do_everything(ledger, message);
        } else {
            lock_table(ledger->table);
        }
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status != 0;
}

static bool try_crash_at(long point) {
    Ledger ledger = new_ledger();
    int proof = join(&ledger);
    Grant own = take(&ledger, 1), read;
    Ticket message;
    Word value = 0;
    CHECK(pwrite(ledger.file.fd, &own.generation, sizeof value, (off_t)own.offset) > 0);
    CHECK(issue_ticket(&ledger, &own, &message) == 0);

    bool was_killed = run_child(&ledger, &message, point);
    run_child(&ledger, NULL, point % 11);

    check_ledger(&ledger);
    CHECK(pread(ledger.file.fd, &value, sizeof value, (off_t)own.offset) > 0);
    CHECK(value == own.generation);
    CHECK(redeem_ticket(&ledger, &message, &read) == 0 && read.offset == own.offset);
    end_hold(&ledger, read.claim);
    end_hold(&ledger, own.claim);
    check_all_comes_back(&ledger);
    close(proof);
    close_ledger(&ledger);
    close(ledger.file.fd);
    return was_killed;
}

int main(void) {
    long point = 0;
    while (try_crash_at(point)) point++;
    CHECK(point > 500);
    printf(" %ld crash points,", point);
    return 0;
}
