// A handler for XLA's CPU runtime that passes each call on to our CUDA handler, with a stream.
// It is built with the installed jaxlib's header, and so also checks our copy of the ABI.
#include <Python.h>

#include <xla/ffi/api/c_api.h>

#include "xla_abi.h"

#define SAME(Ours, ours, Theirs, theirs) \
    static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs))
SAME(XlaApi, version.minor, Api, api_version.minor_version);
SAME(XlaApi, create_error, Api, XLA_FFI_Error_Create);
SAME(XlaApi, get_stream, Api, XLA_FFI_Stream_Get);
SAME(XlaErrorRequest, code, Error_Create_Args, errc);
SAME(XlaStreamRequest, stream, Stream_Get_Args, stream);
SAME(XlaMetadata, traits, Metadata, traits);
SAME(XlaMetadataRequest, metadata, Metadata_Extension, metadata);
SAME(XlaBuffer, shape, Buffer, dims);
SAME(XlaArray, data, Array, data);
SAME(XlaFrame, stage, CallFrame, stage);
SAME(XlaFrame, operands.items, CallFrame, args.args);
SAME(XlaFrame, results.items, CallFrame, rets.rets);
SAME(XlaFrame, attributes.items, CallFrame, attrs.attrs);

static XLA_FFI_Handler *on_cuda;

extern "C" void forward_to(PyObject *capsule) {
    PyGILState_STATE state = PyGILState_Ensure();
    on_cuda = reinterpret_cast<XLA_FFI_Handler *>(PyCapsule_GetPointer(capsule, nullptr));
    PyGILState_Release(state);
}

// It stands in for cuCtxGetDevice.
extern "C" int second_device(int *device) {
    *device = 1;
    return 0;
}

extern "C" XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame) {
    if (frame->extension_start) return on_cuda(frame);
    XLA_FFI_Api api = *frame->api;
    api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args *request) -> XLA_FFI_Error * {
        request->stream = reinterpret_cast<void *>(0xA000);
        return nullptr;
    };
    XLA_FFI_CallFrame changed = *frame;
    changed.api = &api;
    return on_cuda(&changed);
}
