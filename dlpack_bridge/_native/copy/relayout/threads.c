// Threads for large copies. Each is started for one copy: there is no pool and no lock, so
// nothing is left to go wrong in a forked child or at exit.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1  // sched_getaffinity
#endif

#include <stdatomic.h>
#include <stdlib.h>

#include "engine.h"

#ifdef _WIN32
#include <process.h>
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
#endif

enum {
    DEFAULT_MAX_THREADS = 8,  // about as many as it takes to saturate memory
    MAX_THREADS = 1024,
    SHARES_PER_THREAD = 4,  // so that a thread that starts late leaves its work to the others
};

typedef struct {
    relayout_work *work;
    const void *context;
    int64_t count;
    int shares;
    atomic_int next_share;
} job;

static int64_t share_start(const job *job, int share) {
    return job->count / job->shares * share + smaller(job->count % job->shares, share);
}

static void take_shares(job *job) {
    for (int share; (share = atomic_fetch_add(&job->next_share, 1)) < job->shares;) {
        job->work(job->context, share_start(job, share), share_start(job, share + 1));
    }
}

// On a busy machine a thread may wait longer for a CPU than the whole copy takes. So the thread
// and the caller race to claim this: if the caller wins, it does not wait, and the thread, which
// must then leave the job alone, frees it.
typedef struct {
    job *job;
    atomic_bool claimed;
#ifdef _WIN32
    HANDLE thread;
#else
    pthread_t thread;
#endif
} worker;

static void run_worker(worker *self) {
    if (atomic_exchange(&self->claimed, true)) {
        free(self);
    } else {
        take_shares(self->job);
    }
}

#ifdef _WIN32
static unsigned __stdcall thread_main(void *self) {
    run_worker(self);
    return 0;
}

static bool start_thread(worker *other) {
    other->thread = (HANDLE)_beginthreadex(NULL, 0, thread_main, other, 0, NULL);
    return other->thread != NULL;
}

static void dismiss(worker *other) {
    HANDLE thread = other->thread;
    if (atomic_exchange(&other->claimed, true)) {
        WaitForSingleObject(thread, INFINITE);
        free(other);
    }
    CloseHandle(thread);
}

static int64_t usable_cpus(void) {
    return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}
#else
static void *thread_main(void *self) {
    run_worker(self);
    return NULL;
}

static bool start_thread(worker *other) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
#ifdef __GLIBC__
    // Linux often queues a new thread behind its busy parent, for longer than the whole copy takes.
    cpu_set_t others;
    int here = sched_getcpu();
    if (here >= 0 && sched_getaffinity(0, sizeof others, &others) == 0 && CPU_COUNT(&others) > 1) {
        CPU_CLR(here, &others);
        (void)pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    }
#endif
    bool started = pthread_create(&other->thread, &attributes, thread_main, other) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

static void dismiss(worker *other) {
    pthread_t thread = other->thread;
    if (atomic_exchange(&other->claimed, true)) {
        pthread_join(thread, NULL);
        free(other);
    } else {
        pthread_detach(thread);
    }
}

static int64_t usable_cpus(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}
#endif

static worker *start_worker(job *job) {
    worker *started = malloc(sizeof *started);
    if (started == NULL) return NULL;
    started->job = job;
    atomic_init(&started->claimed, false);
    if (start_thread(started)) return started;
    free(started);
    return NULL;
}

static NEVER_INLINE void in_parallel(relayout_work *work, const void *context, int64_t count,
                                     int threads) {
    job shared = {work, context, count, (int)smaller(count, threads * SHARES_PER_THREAD), 0};
    worker *workers[MAX_THREADS];
    int started = 0;
    while (started < threads - 1 && (workers[started] = start_worker(&shared)) != NULL) started++;
    take_shares(&shared);
    while (started > 0) dismiss(workers[--started]);
}

static _Thread_local bool works_alone;

void dlb_relayout_work_alone(bool is_alone) {
    works_alone = is_alone;
}

void relayout_share_out(relayout_work *work, const void *context, int64_t count, int64_t nbytes) {
    int64_t threads = smaller(nbytes / BYTES_PER_THREAD, count);
    if (threads > 1) threads = works_alone ? 1 : smaller(threads, dlb_relayout_threads());
    if (threads > 1) {
        in_parallel(work, context, count, (int)threads);
    } else {
        work(context, 0, count);
    }
}

static atomic_int requested_threads, most_by_default = DEFAULT_MAX_THREADS;

void dlb_relayout_set_threads(int count, int quota) {
    atomic_store(&most_by_default,
                 quota > 0 ? (int)smaller(quota, DEFAULT_MAX_THREADS) : DEFAULT_MAX_THREADS);
    atomic_store(&requested_threads, (int)smaller(count, MAX_THREADS));
}

int dlb_relayout_threads(void) {
    int requested = atomic_load(&requested_threads);
    return requested > 0 ? requested
                         : (int)larger(smaller(usable_cpus(), atomic_load(&most_by_default)), 1);
}
