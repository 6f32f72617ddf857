//! Sizes against wide arithmetic, and names against the parts that they were made of.

use kvferry_core::{
    host::{HostName, Port},
    metadata::Metadata,
    size::{ByteSize, SizeError},
};
use proptest::{collection::vec, option, prelude::*};
use std::net::{IpAddr, SocketAddr};

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn size_is_the_exact_product(
        whole in prop_oneof![0..5000u64, any::<u64>()],
        thousandths in 0..1000u32,
        power in 1..=4usize,
        (space, suffix) in (" ?", "(i?[bB])?"),
    ) {
        let text = format!("{whole}.{thousandths:03}{space}{}{suffix}", ["k", "M", "g", "T"][power - 1]);
        let exact = ((u128::from(whole) * 1000 + u128::from(thousandths)) << (10 * power)) / 1000;
        prop_assert_eq!(text.parse(), exact.try_into().map(ByteSize).or(Err(SizeError::Overflow)));
    }

    #[test]
    fn printed_size_is_parsed_back(bits: u64, shift in 0..64) {
        let size = ByteSize(bits << shift);
        prop_assert_eq!(size.to_string().parse(), Ok(size));
    }

    #[test]
    fn name_splits_into_its_parts(ip: IpAddr, port: u16, npu in option::of(any::<u32>())) {
        let suffix = npu.map(|npu| format!(":npu_{npu}")).unwrap_or_default();
        let (text, host) = (format!("{}{suffix}", SocketAddr::new(ip, port)), ip.to_string());
        let name = HostName::parse(&text).unwrap();
        prop_assert_eq!((name.host, name.port, name.npu), (&*host, Port::Number(port), npu));
        prop_assert_eq!(name.to_string(), text);
    }

    #[test]
    fn any_host_that_is_taken_makes_a_name_that_peers_can_parse(text in r"[\[\]:%/ a1.é]{0,12}") {
        if let Ok(name) = HostName::parse(&text) {
            let printed = name.with_port(15000).to_string();
            prop_assert_eq!(HostName::parse(&printed), Ok(name.with_port(15000)));
        }
    }

    #[test]
    fn endpoint_list_keeps_its_order(servers in vec("[a-z]{1,5}:[1-9]{1,4}", 1..5), glue in "[,;] ?") {
        let text = servers.join(&glue);
        let Ok(Metadata::Service(service)) = Metadata::parse(&text) else { panic!("{text}") };
        prop_assert_eq!(service.servers().map(|name| name.to_string()).collect::<Vec<_>>(), servers);
    }

    #[test]
    fn no_part_of_a_password_is_taken_for_a_server(scheme in "etcd|redis", password in r"[@:/,;?a1é]{0,9}") {
        let text = format!("{scheme}://user:{password}@host:1");
        let Ok(Metadata::Service(service)) = Metadata::parse(&text) else { panic!("{text}") };
        prop_assert_eq!((service.username, service.password), ("user", &*password));
        prop_assert!(service.servers().eq(HostName::parse("host:1")));
    }

    #[test]
    fn space_around_any_text_changes_nothing(text in r"[0-9._eE+\-kKiBg é:/]{0,10}|\PC{0,20}") {
        let padded = format!("\t {text} \r\n");
        prop_assert_eq!(padded.parse::<ByteSize>(), text.parse());
        prop_assert_eq!(HostName::parse(&padded), HostName::parse(&text));
        prop_assert_eq!(Metadata::parse(&padded), Metadata::parse(&text));
    }
}
