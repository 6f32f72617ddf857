//! Declaring the functions of a library that is opened at run time.

/// Makes a struct with a pointer to each function, and its constructor `find_in`, which gives
/// `None` if one is missing. Those after `optional` are `Option`s.
///
/// The crate that uses it needs `libloading`, and must declare each function with its true type.
#[doc(hidden)]
#[macro_export]
macro_rules! library {
    (
        $library:ident { $($name:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)* }
        optional { $($other:ident($($its_argument:ty),* $(,)?) $(-> $its_result:ty)?;)* }
    ) => {
        #[allow(non_snake_case)]
        pub(crate) struct $library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(crate) $other: Option<unsafe extern "C" fn($($its_argument),*) $(-> $its_result)?>,)*
        }

        impl $library {
            pub(crate) fn find_in(library: libloading::Library) -> Option<Self> {
                let library = ::core::mem::ManuallyDrop::new(library);
                Some(Self {
                    // SAFETY: the type is the one in the library's header, and the library is
                    // never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.ok()?,)*
                    // SAFETY: the type is the header's here too, and the library stays loaded.
                    $($other: unsafe { library.get(stringify!($other)) }.ok().map(|it| *it),)*
                })
            }
        }
    };
}
