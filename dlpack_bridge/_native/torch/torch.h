/* What we read of PyTorch's C++ objects. Nothing is built against it: _adapters/torch finds each
 * word and each function on first use, and tests them against PyTorch's answers in Python. */
#ifndef DLB_TORCH_H
#define DLB_TORCH_H

#include "../core.h"

/* bytes.c */
/* The words of a Python storage's StorageImpl, or NULL if it is none. */
void **words_of_storage(PyObject *storage);
void *bytes_of(void **storage_words);
/* Whether they come from an allocator that we know. Copy-on-write bytes move when they are used. */
bool has_known_bytes(void **storage_words);

/* reader.c. Each returns false, with no exception, if Python must be asked instead. */
bool has_plain_memory(PyObject *tensor);
/* For a tensor that has plain memory. The description is valid until Python next runs. */
bool describe_torch_tensor(PyObject *tensor, DLTensor *lent);
bool find_torch_bytes(PyObject *storage, size_t *start, size_t *size);
extern PyMethodDef torch_reader_functions[];

#endif
