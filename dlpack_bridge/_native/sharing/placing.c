/* The last step of `share`: the leaves are planned, and one block takes all their copies. */
#include "sharing.h"

#include "../copy/copy.h"
#include "../copy/relayout/relayout.h"

/* A block of up to this size is often still in this core's cache, and the pipeline's other
 * processes are using the other cores. More threads then only slow a plain copy down. */
#define ONE_THREAD_BYTES (32 << 20)

typedef struct {
    Tensor *result;
    const Tensor *source; /* what is to be copied into it, or NULL */
    bool is_replica;      /* or else the planner chose its dtype and strides */
    uint64_t start;       /* in the block */
} Job;

/* Returns the block's new size. A sum that would overflow stays at one that is refused. */
static uint64_t append_to_block(Job *job, uint64_t size) {
    const uint64_t most = (uint64_t)1 << 63;
    job->start = (size + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
    return job->start + Py_MIN(bytes_needed(job->result, 0), most - job->start);
}

#ifdef __linux__
/* The same view, which holds only its block. NULL with no exception: it is not in shared memory. */
static Tensor *as_shared(Tensor *leaf, const Job *previous) {
    PyObject *last = previous ? previous->result->owner : NULL;
    Block *block = find_block(leaf, last && Py_IS_TYPE(last, &BlockType) ? (Block *)last : NULL);
    if (!block) return NULL;
    Tensor *view = shallow_copy(leaf);
    if (view) {
        view->flags = forwarded_flags(leaf);
        set_owner(view, (PyObject *)block);
    }
    Py_DECREF(block);
    return view;
}

int give_shared_memory(Tensor *meta, uint64_t align) {
    if (!meta->extent.size) return give_memory(meta, align);
    Block *block = new_shared_block(bytes_needed(meta, align));
    if (!block) return -1;
    place_in(meta, block->hold->start, align);
    set_owner(meta, (PyObject *)block);
    Py_DECREF(block);
    return 0;
}

static int give_all_memory(Job *jobs, Py_ssize_t count, uint64_t size) {
    Block *block = size ? new_shared_block(size) : NULL;
    int outcome = size && !block ? -1 : 0;
    for (Job *job = jobs; job < jobs + count && !outcome; job++) {
        if (!job->source) continue;
        if (job->result->extent.size) {
            place_in(job->result, block->hold->start + job->start, 0);
            set_owner(job->result, (PyObject *)block);
        } else {
            outcome = give_memory(job->result, 0);
        }
    }
    Py_XDECREF(block);
    return outcome;
}
#else
static Tensor *as_shared(Tensor *Py_UNUSED(leaf), const Job *Py_UNUSED(previous)) {
    return NULL;
}

int give_shared_memory(Tensor *Py_UNUSED(meta), uint64_t Py_UNUSED(align)) {
    raise_error(HOOK_BRIDGE_ERROR,
                "shared=True needs Linux, as writes would not reach another process here; fill an "
                "ordinary tensor, and send share() of it");
    return -1;
}

/* Only the values will travel, so a write would be lost. */
static int give_all_memory(Job *jobs, Py_ssize_t count, uint64_t Py_UNUSED(size)) {
    for (Job *job = jobs; job < jobs + count; job++) {
        if (job->source && give_memory(job->result, 0) < 0) return -1;
        job->result->flags |= TENSOR_READ_ONLY;
    }
    return 0;
}
#endif

static Job plan_job(Tensor *leaf, const Job *previous) {
    if (is_postponed(leaf)) {
        return (Job){.result = shallow_copy(leaf), .source = (Tensor *)leaf->context};
    }
    if (check_readable(leaf) < 0) return (Job){0};
    Tensor *view = as_shared(leaf, previous);
    if (view || PyErr_Occurred()) return (Job){.result = view};
    return (Job){.result = meta_of_replica(leaf), .source = leaf, .is_replica = true};
}

static int run_job(const Job *job, uint64_t block_size) {
    if (!job->source) return 0;
    job->result->flags &= ~(uint32_t)TENSOR_IS_COPY; /* it will not be private */
    if (!job->is_replica) return fill_copy(job->result, job->source);
    dlb_relayout_work_alone(block_size < ONE_THREAD_BYTES);
    int outcome = fill_replica(job->result, job->source);
    dlb_relayout_work_alone(false);
    if (outcome < 0 || !is_tracking()) return outcome;
    PyObject *noted = call_hook(HOOK_NOTE_SHARED, "(O)", job->result);
    Py_XDECREF(noted);
    return noted ? 0 : -1;
}

/* Returns how many it has planned. Leaves that are one object get one result. */
static Py_ssize_t plan_jobs(Job *jobs, PyObject **leaves, Py_ssize_t count, uint64_t *size) {
    Indices firsts;
    init_indices(&firsts);
    if (reserve_indices(&firsts, count) < 0) return 0;
    Py_ssize_t at = 0;
    for (; at < count; at++) {
        Py_ssize_t *first = index_of(&firsts, leaves[at]);
        if (*first >= 0) {
            jobs[at] = (Job){.result = (Tensor *)Py_NewRef(jobs[*first].result)};
            continue;
        }
        *first = at;
        jobs[at] = plan_job((Tensor *)leaves[at], at ? &jobs[at - 1] : NULL);
        if (!jobs[at].result) break;
        if (jobs[at].source && jobs[at].result->extent.size) {
            *size = append_to_block(&jobs[at], *size);
        }
    }
    free_block(firsts.table);
    return at;
}

int share_leaves(const TreeDef *treedef, PyObject **leaves) {
    Py_ssize_t count = treedef->leaf_count, done = 0;
    Job *jobs = new_block((size_t)count, sizeof *jobs);
    if (!jobs) return -1;
    uint64_t size = 0;
    Py_ssize_t planned = plan_jobs(jobs, leaves, count, &size);
    if (planned < count) {
        locate_leaf(treedef, planned);
    } else if (give_all_memory(jobs, count, size) == 0) {
        while (done < count && run_job(&jobs[done], size) == 0) done++;
        if (done < count) locate_leaf(treedef, done);
    }
    for (Py_ssize_t at = 0; at < planned; at++) Py_SETREF(leaves[at], (PyObject *)jobs[at].result);
    free_block(jobs);
    return done == count ? 0 : -1;
}
