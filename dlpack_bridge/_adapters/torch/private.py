"""Every private name of PyTorch that we use, by the feature that needs it."""

from dlpack_bridge._model.private_names import Name, PrivateNames


class Private(PrivateNames):
    framework, releases = "torch", "2.5 to 2.14"

    # Quicker than the public ways, which are used if these are gone.
    increment_version = Name("torch._C:_increment_version")
    is_tracing = Name("torch._C:_is_tracing")
    current_raw_stream = Name("torch._C:_cuda_getCurrentRawStream")
    dual_level = "_current_level"  # a variable of torch.autograd.forward_ad
    dispatch_variables = Name("torch.utils._python_dispatch:__dict__")
    in_dispatch_mode = "_is_in_torch_dispatch_mode"  # one of those variables

    # Under torch.jit.trace and make_fx.
    get_trace = Name("torch._C:_get_tracing_state")
    set_trace = Name("torch._C:_set_tracing_state")
    value_in_trace = Name("torch._C:_get_value_trace")
    is_forward_grad_enabled = Name("torch._C:_is_fwd_grad_enabled")
    has_proxy_slot = Name("torch.fx.experimental.proxy_tensor:has_proxy_slot")

    # Under the transforms of torch.func.
    is_transformed = Name("torch._C._functorch:is_functorch_wrapped_tensor")
    is_functional = Name("torch:_is_functional_tensor")
    is_legacy_batched = Name("torch._C._functorch:is_legacy_batchedtensor")
    unwrapped = Name("torch._C._functorch:get_unwrapped")
    current_transform = Name("torch._C._functorch:peek_interpreter_stack")
    outside_transforms = Name("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")

    # Tensors that have no memory, or a pending operation.
    FakeTensor = Name("torch._subclasses.fake_tensor:FakeTensor")
    FunctionalTensor = Name("torch._subclasses.functional_tensor:FunctionalTensor")
    is_zero_tensor = Name("torch:Tensor._is_zerotensor")
    neg_view = Name("torch:Tensor._neg_view")

    # Holding the bytes of a storage.
    handle = "_cdata"  # the address of a storage's or a tensor's C++ object
    is_copy_on_write = Name("torch._C:_is_cow_tensor")
    no_dispatch = Name("torch._C:_DisableTorchDispatch")
    no_transforms = Name("torch._C:_DisableFuncTorch")

    # Asking from C: what the libraries export, and what the self-test needs. They only save time.
    extension_file = Name("torch._C:__file__")
    impl_vtable = "_ZTVN3c1010TensorImplE"
    impl_requires_grad = "_ZNK3c1010TensorImpl13requires_gradEv"
    native_is_neg = "_ZN2at6native6is_negERKNS_6TensorE"
    native_is_conj = "_ZN2at6native7is_conjERKNS_6TensorE"
    native_is_inference = "_ZN2at6native12is_inferenceERKNS_6TensorE"
    bump_version = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
    tracing_state = "_ZN5torch3jit6tracer15getTracingStateEv"
    version = "_version"
    graph_by_tracing = Name("torch._C:_create_graph_by_tracing")

    # How to flatten the instances of a class, or None if it is not a registered node.
    node_registration = Name("torch.utils._pytree:SUPPORTED_NODES.get")

    # Under torch.compile.
    dynamo = "torch._dynamo"  # the module that it loads
    original_callable = "_torchdynamo_orig_callable"  # it compiles this in its owner's place,
    wrapper_id = "_torchdynamo_wrapper_id"  # if this is the owner's id

    # Making Dynamo compile again when an argument has another attribute.
    comptime = Name("torch._dynamo.comptime:comptime")
    tracker_of = Name(
        "torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker"
    )
    AttrSource = Name("torch._dynamo.source:AttrSource")
    length_guard = Name("torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH")
    install_guard = Name("torch._dynamo.guards:install_guard")

    # `enforce`.
    operator_of_custom_op = "_opoverload"
    schema = "_schema"

    # `wrap`, called from PyTorch.
    is_transforming = Name("torch._C:_are_functorch_transforms_active")
    unwrap_if_dead = Name("torch._C._functorch:unwrap_if_dead")
    keeps_graph = Name("torch._C._autograd:_get_current_graph_task_keep_graph")
    below_autograd = Name("torch._C:_AutoDispatchBelowAutograd")
    transforms = Name("torch._C._functorch:get_interpreter_stack")
    forward_mode = Name("torch.autograd.forward_ad:_set_fwd_grad_enabled")
    outside_modes = Name("torch.utils._python_dispatch:_disable_current_modes")

    # `wrap`, skipping the dispatcher for a declared kernel. These only save time.
    empty_on_host = Name("torch._C:_dynamo.guards._empty_strided_cpu")
    node_class = "_backward_cls"  # of an autograd function
    has_function_mode = Name("torch._C:_is_torch_function_mode_enabled")

    # `wrap`, keeping an exported kernel's gradient from the cache. Its digest mostly does that too.
    node_in_dynamo = Name("torch._dynamo.utils:get_current_node")

    # `wrap`, holding a PyTorch function to the rules of a trace.
    DispatchMode = Name("torch.utils._python_dispatch:TorchDispatchMode")
    hides_from_dynamo = "_should_skip_dynamo"  # a class method of that
    push_mode = Name("torch._C:_push_on_torch_dispatch_stack")
    pop_mode = Name("torch._C:_pop_torch_dispatch_stack")
    mode_count = Name("torch._C:_len_torch_dispatch_stack")
    current_mode = Name("torch.utils._python_dispatch:_get_current_dispatch_mode")
    current_backward_pass = Name("torch._C:_current_graph_task_id")
    view_base = "_base"
    bare_operator = "_op"
    compiler_variables = Name("torch._dynamo.eval_frame:__dict__")
    stance = "_stance"  # one of those. The public way to set it takes as long as a small call.
    compiler_settings = Name("torch._dynamo:config")  # for 2.5, which has no stances
    frame_callback = Name("torch._C._dynamo.eval_frame:get_eval_frame_callback")

    # `wrap`, for the higher derivatives of fused operators.
    saved = "_saved_"  # the start of the name of what a node of autograd has saved
    plain_attention = Name("torch:_scaled_dot_product_attention_math")

    # `wrap`, finding the shapes of a PyTorch function's results. `enforce` uses the first too.
    FakeTensorMode = Name("torch._subclasses.fake_tensor:FakeTensorMode")
    current_node = Name("torch._C:_current_autograd_node")
    swap_tensors = Name("torch._C:_swap_tensor_impl")
    patch_config = Name("torch._functorch.config:patch")
    DataDependentOutput = Name("torch._subclasses.fake_tensor:DataDependentOutputException")
    DynamicOutputShape = Name("torch._subclasses.fake_tensor:DynamicOutputShapeException")
    UnsupportedOperator = Name("torch._subclasses.fake_tensor:UnsupportedOperatorException")
