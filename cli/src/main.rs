fn main() -> std::process::ExitCode {
    #[cfg(all(target_feature = "crt-static", target_env = "gnu"))]
    use_built_in_resolver();
    berm::run()
}

/// A static glibc would otherwise load the modules that the host's `nsswitch.conf` names. They are built for the
/// host's glibc, and can crash another one.
#[cfg(all(target_feature = "crt-static", target_env = "gnu"))]
fn use_built_in_resolver() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        /// From glibc's `nss.h`.
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both arguments are C strings, and no other thread exists yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
