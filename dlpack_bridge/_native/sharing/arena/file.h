/* The shared file as the kernel sees it: its pages, and the locks that tell who lives. */
#ifndef DLB_FILE_H
#define DLB_FILE_H

#include "table.h"

#ifdef __linux__
typedef struct {
    int fd;
    Word device, inode;
    Word capacity; /* of its file system */
} SharedFile;

int describe_file(SharedFile *file, int fd);
/* A daemon closes every descriptor, and the number may then stand for a file of the user's. So each
 * function below asks this first, and fails with EBADF. */
bool is_still_open(const SharedFile *file);
Word free_bytes_of(const SharedFile *file);
/* A write to a page that was not added first is a SIGBUS if the file system is full. */
int add_pages(const SharedFile *file, Word offset, Word size);
int remove_pages(const SharedFile *file, Word offset, Word size);
int map_file(const SharedFile *file, Word offset, Word size, void **start);

/* Excludes the other processes while the table is made. */
int lock_file(const SharedFile *file, bool is_locked);

/* A process shows that it lives by a lock on one byte. `open_proof` takes that lock with a new
 * descriptor, which a forked child can inherit. */
int open_proof(const SharedFile *file, Word process, int *proof);
/* Hands the lock over to a mapping, and closes `proof`. The lock then lasts exactly as long as the
 * address space: no close ends it early, and no child prolongs it. NULL if `proof` had to stay. */
void *keep_proof(int proof);
void drop_proof(void *kept);
bool has_died(const SharedFile *file, Word process);
#endif

#endif
