/* Reading a file into tensors with the engine's threads, and mapping one. Python's own calls serve
 * on Windows. */
#include "../copy/copy.h"

#ifndef _WIN32
#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../copy/relayout/engine.h"

#define BLOCK_BYTES ((int64_t)64 << 10)            /* threads take whole blocks */
#define BYTES_BETWEEN_SIGNALS ((int64_t)256 << 20) /* so that Ctrl-C does not wait for the rest */
#define END_OF_FILE (-1)

#ifdef __linux__
#define MOST_VECTORS 256
#define read_vectors preadv
#else /* macOS has preadv only from 11 */
#define MOST_VECTORS 1
#define read_vectors(file, vectors, count, at) pread(file, vectors->iov_base, vectors->iov_len, at)
#endif

/* Bytes that lie together both in the file and in memory. */
typedef struct {
    char *memory;
    int64_t position, nbytes;
    int64_t end; /* its bytes and those of all the runs before it */
} Run;

/* The bytes of all the runs are numbered in turn. Those from `begin` to `end` are to be read. */
typedef struct {
    int descriptor;
    const Run *runs;
    Py_ssize_t count;
    int64_t begin, end;
    atomic_int *failure; /* an errno, END_OF_FILE or 0 */
} Reading;

static const Run *run_with(const Reading *reading, int64_t byte) {
    Py_ssize_t low = 0, high = reading->count - 1;
    while (low < high) {
        Py_ssize_t middle = low + (high - low) / 2;
        if (reading->runs[middle].end > byte) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return reading->runs + low;
}

/* One call reads as many runs as follow one another in the file. It may stop anywhere. */
static void read_blocks(const void *context, int64_t first, int64_t last) {
    const Reading *reading = context;
    int64_t byte = reading->begin + first * BLOCK_BYTES;
    const int64_t end = smaller(reading->begin + last * BLOCK_BYTES, reading->end);
    while (byte < end && !atomic_load(reading->failure)) {
        const Run *run = run_with(reading, byte);
        const int64_t position = run->position + run->nbytes - (run->end - byte);
        struct iovec vectors[MOST_VECTORS];
        int count = 0;
        for (int64_t next = byte;; run++) {
            int64_t length = smaller(run->end, end) - next;
            vectors[count++] =
                (struct iovec){run->memory + (run->nbytes - (run->end - next)), (size_t)length};
            next += length;
            if (next == end || count == MOST_VECTORS) break;
            if (run[1].position != run->position + run->nbytes) break;
        }
        ssize_t done = read_vectors(reading->descriptor, vectors, count, (off_t)position);
        if (done > 0) {
            byte += done;
        } else if (done == 0 || errno != EINTR) {
            atomic_store(reading->failure, done ? errno : END_OF_FILE);
        }
    }
}

static int compare_positions(const void *first, const void *second) {
    int64_t a = ((const Run *)first)->position, b = ((const Run *)second)->position;
    return (a > b) - (a < b);
}

/* Fills in `each` runs for each tensor, in the order of the file. */
static int find_runs(Run *runs, PyObject *tensors, PyObject *positions, Py_ssize_t each) {
    Py_ssize_t count = PyTuple_GET_SIZE(positions);
    bool is_sorted = true;
    for (Py_ssize_t at = 0; at < count; at++) {
        const Tensor *tensor = (Tensor *)PyTuple_GET_ITEM(tensors, at / each);
        if (!Py_IS_TYPE((PyObject *)tensor, &TensorType) || !has_own_buffer(tensor) ||
            tensor->extent.low || tensor->extent.high % each) {
            PyErr_SetString(PyExc_ValueError, "expected new Tensors that divide into equal runs");
            return -1;
        }
        int64_t nbytes = tensor->extent.high / each;
        uint64_t position;
        if (parse_unsigned(PyTuple_GET_ITEM(positions, at), "a position",
                           (uint64_t)(INT64_MAX - nbytes), &position) < 0) {
            return -1;
        }
        runs[at] =
            (Run){(char *)tensor->view.data + at % each * nbytes, (int64_t)position, nbytes, 0};
        is_sorted &= !at || runs[at - 1].position <= runs[at].position;
    }
    if (!is_sorted) qsort(runs, (size_t)count, sizeof *runs, compare_positions);
    for (Py_ssize_t at = 0; at < count; at++) {
        runs[at].end = (at ? runs[at - 1].end : 0) + runs[at].nbytes;
    }
    return 0;
}

static PyObject *read_all(int descriptor, const Run *runs, Py_ssize_t count) {
    atomic_int failure = 0;
    const int64_t total = runs[count - 1].end;
    for (int64_t begin = 0; begin < total && !failure; begin += BYTES_BETWEEN_SIGNALS) {
        if (begin && PyErr_CheckSignals() < 0) return NULL;
        const int64_t nbytes = smaller(total - begin, BYTES_BETWEEN_SIGNALS);
        const Reading reading = {descriptor, runs, count, begin, begin + nbytes, &failure};
        Py_BEGIN_ALLOW_THREADS
        relayout_share_out(read_blocks, &reading, (nbytes - 1) / BLOCK_BYTES + 1, nbytes);
        Py_END_ALLOW_THREADS
    }
    if (failure <= 0) return PyBool_FromLong(failure != END_OF_FILE);
    errno = failure;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* read_runs(descriptor, tensors, positions): False if the file ends too soon. The tensors come from
 * `allocate`. With n positions for each, their memory is read as n equal runs. */
static PyObject *read_runs(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor;
    PyObject *tensors, *positions;
    if (!PyArg_ParseTuple(args, "iO!O!", &descriptor, &PyTuple_Type, &tensors, &PyTuple_Type,
                          &positions)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(positions), tensor_count = PyTuple_GET_SIZE(tensors);
    if (!count || !tensor_count || count % tensor_count) {
        return PyErr_Format(PyExc_ValueError, "expected as many positions for each tensor");
    }
    Run *runs = PyMem_New(Run, (size_t)count);
    if (!runs) return PyErr_NoMemory();
    bool failed = find_runs(runs, tensors, positions, count / tensor_count) < 0;
    PyObject *result = failed ? NULL : read_all(descriptor, runs, count);
    PyMem_Free(runs);
    return result;
}

static void unmap(void *resource) {
    struct iovec *mapping = resource;
    munmap(mapping->iov_base, mapping->iov_len);
    free(mapping);
}

/* map_file(descriptor, nbytes): its bytes, copy-on-write. Unlike Python's mmap before 3.13, the
 * result holds no descriptor, of which a process may have fewer than a checkpoint has shards. */
static PyObject *map_file(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor, flags = MAP_PRIVATE;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "in", &descriptor, &nbytes)) return NULL;
#ifdef __linux__
    flags |= MAP_NORESERVE; /* or one that is larger than memory and swap is refused */
#endif
    const int64_t shape = nbytes, stride = 1;
    Tensor *tensor =
        meta_on_host((dlb_layout){1, &shape, &stride}, (ElementType){{kDLUInt, 8, 1}, false});
    if (!tensor) return NULL;
    struct iovec *mapping = malloc(sizeof *mapping);
    void *start = MAP_FAILED;
    if (mapping) {
        Py_BEGIN_ALLOW_THREADS
        start = mmap(NULL, (size_t)nbytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
        Py_END_ALLOW_THREADS
    }
    if (start == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        free(mapping);
        Py_DECREF(tensor);
        return NULL;
    }
    *mapping = (struct iovec){start, (size_t)nbytes};
    tensor->view.data = start;
    tensor->flags = 0;
    tensor->resource = mapping;
    tensor->release = unmap;
    return (PyObject *)tensor;
}
#endif

PyMethodDef file_functions[] = {
#ifndef _WIN32
    {"read_runs", read_runs, METH_VARARGS, NULL},
    {"map_file", map_file, METH_VARARGS, NULL},
#endif
    {NULL, NULL, 0, NULL},
};
