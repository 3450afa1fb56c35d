#define _GNU_SOURCE 1
#define _FILE_OFFSET_BITS 64

#include "file.h"

#ifdef __linux__
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* Older kernels undo a whole fallocate at any signal, so with a timer a long one never ends. */
#define BYTES_PER_CALL ((Word)4 << 20)
#define UNLIMITED ((Word)1 << (CLASSES - 1))

int describe_file(SharedFile *file, int fd) {
    struct stat status;
    struct statvfs system;
    if (fstat(fd, &status) < 0 || fstatvfs(fd, &system) < 0) return errno;
    Word capacity = (Word)system.f_blocks * system.f_frsize;
    if (!capacity || capacity > UNLIMITED) capacity = UNLIMITED;
    *file = (SharedFile){fd, status.st_dev, status.st_ino, capacity};
    return 0;
}

bool is_still_open(const SharedFile *file) {
    struct stat status;
    return fstat(file->fd, &status) == 0 && status.st_dev == file->device &&
           status.st_ino == file->inode;
}

Word free_bytes_of(const SharedFile *file) {
    struct statvfs system;
    if (!is_still_open(file) || fstatvfs(file->fd, &system) < 0 || !system.f_blocks) {
        return UNLIMITED;
    }
    return (Word)system.f_bavail * system.f_frsize;
}

static int change_pages(const SharedFile *file, int mode, Word offset, Word size) {
    if (!is_still_open(file)) return EBADF;
    while (fallocate(file->fd, mode, (off_t)offset, (off_t)size) < 0) {
        if (errno != EINTR) return errno;
    }
    return 0;
}

int add_pages(const SharedFile *file, Word offset, Word size) {
    int error = 0;
    for (Word done = 0; done < size && !error; done += BYTES_PER_CALL) {
        Word rest = size - done;
        error = change_pages(file, 0, offset + done, rest < BYTES_PER_CALL ? rest : BYTES_PER_CALL);
    }
    return error;
}

int remove_pages(const SharedFile *file, Word offset, Word size) {
    return size ? change_pages(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) : 0;
}

int map_file(const SharedFile *file, Word offset, Word size, void **start) {
    if (!is_still_open(file)) return EBADF;
    if ((size_t)size != size) return ENOMEM;
    void *mapped =
        mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, (off_t)offset);
    if (mapped == MAP_FAILED) return errno;
    *start = mapped;
    return 0;
}

static struct flock lock_on(Word byte, short type) {
    return (struct flock){.l_type = type, .l_start = (off_t)byte, .l_len = 1};
}

static int set_lock(int fd, Word byte, short type) {
    struct flock lock = lock_on(byte, type);
    while (fcntl(fd, F_OFD_SETLKW, &lock) < 0) {
        if (errno != EINTR) return errno;
    }
    return 0;
}

int lock_file(const SharedFile *file, bool is_locked) {
    return set_lock(file->fd, NO_ROW, is_locked ? F_WRLCK : F_UNLCK);
}

int open_proof(const SharedFile *file, Word process, int *proof) {
    if (!is_still_open(file)) return EBADF;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->fd);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno;
    int error = set_lock(fd, process, F_RDLCK);
    if (error) {
        close(fd);
    } else {
        *proof = fd;
    }
    return error;
}

void *keep_proof(int proof) {
    void *kept = mmap(NULL, 1, PROT_NONE, MAP_SHARED, proof, 0);
    if (kept == MAP_FAILED) return NULL;
    (void)madvise(kept, 1, MADV_DONTFORK); /* without it, holds only end later */
    close(proof);
    return kept;
}

void drop_proof(void *kept) {
    if (kept) munmap(kept, 1);
}

bool has_died(const SharedFile *file, Word process) {
    struct flock lock = lock_on(process, F_WRLCK);
    return fcntl(file->fd, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK &&
           is_still_open(file);
}
#endif
