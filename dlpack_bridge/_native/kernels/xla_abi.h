/* The part of XLA's foreign function interface that we use, so that nothing is built against
 * jaxlib. It has not changed since JAX 0.4.35. The tests compare it with each release's own
 * c_api.h. */
#ifndef DLB_XLA_ABI_H
#define DLB_XLA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_METADATA = 1, XLA_ARRAY = 1, XLA_EXECUTE = 3, XLA_INVALID_ARGUMENT = 3, XLA_S64 = 5 };

typedef struct XlaExtension {
    size_t size;
    int type;
    struct XlaExtension *next;
} XlaExtension;

#define XLA_HEAD \
    size_t size; \
    XlaExtension *extensions

typedef struct {
    XLA_HEAD;
    int major, minor;
} XlaVersion;

typedef struct {
    size_t size;
    XlaVersion version;
    uint32_t traits;
} XlaMetadata;

typedef struct {
    XlaExtension base;
    XlaMetadata *metadata;
} XlaMetadataRequest;

typedef struct {
    XLA_HEAD;
    const char *message;
    int code;
} XlaErrorRequest;

typedef struct {
    XLA_HEAD;
    void *context, *stream;
} XlaStreamRequest;

typedef struct {
    XLA_HEAD;
    XlaVersion version;
    const void *internal;
    void *(*create_error)(XlaErrorRequest *);
    void *unused[3];
    void *(*get_stream)(XlaStreamRequest *);
} XlaApi;

typedef struct {
    XLA_HEAD;
    int dtype;
    void *data;
    int64_t ndim, *shape;
} XlaBuffer;

typedef struct {
    XLA_HEAD;
    int64_t count;
    int *types;
    XlaBuffer **items;
} XlaBuffers;

typedef struct {
    int dtype;
    size_t count;
    const void *data;
} XlaArray;

typedef struct {
    XLA_HEAD;
    int64_t count;
    int *types;
    void *names;
    void **items;
} XlaAttributes;

typedef struct {
    XLA_HEAD;
    const XlaApi *api;
    void *context;
    int stage;
    XlaBuffers operands, results;
    XlaAttributes attributes;
} XlaFrame;

#endif
