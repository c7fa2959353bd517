//! The kubelet's and the container runtime's wire contracts, and the transports that they need.
//!
//! The `.proto` files hold only the fields that Berth reads or writes. Protobuf skips the rest.

pub mod grpc;
pub mod nri;

pub mod registration {
    tonic::include_proto!("pluginregistration");
}

pub mod dra {
    pub mod v1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }
    pub mod health {
        tonic::include_proto!("v1alpha1");
    }
    pub mod v1beta1 {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1beta1");
    }
}

pub mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

pub mod cri {
    tonic::include_proto!("runtime.v1");
}
