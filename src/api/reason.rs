//! Every reason that Spillway gives in a condition, a status or an Event. Users see the names, so they must last.

macro_rules! reasons {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($name),* }

        impl Reason {
            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }
        }
    };
}

reasons! {
    Abandoned AddressIsAliased Available CapacityTooLarge CertificateDenied CertificateExpired CertificateInvalid
    CertificateIssued CertificateMissing CertificateNotSigned CertificateRequestFailed CertificateUntrusted ClaimMissing
    CommandFailed Connected Connecting CredentialExpired CredentialRejected DaemonSetPod DataElsewhere Direct
    DrainBlocked Draining ForeignRefused ForeignUnschedulable ForeignVolumeLost HandedBack HostnameMayChange
    InsufficientRights InvalidAnnotation KubeconfigInvalid KubeconfigUnsafe LabelsLost LoopbackAddress NameReserved
    NameTaken NamespaceNotAllowed NamespaceNotOffloaded NamespaceNotReserved NamespaceRefused NamespaceReplaced
    NamespaceShadowed NamespaceTaken NamespaceTerminating NamespaceUnreadable NoHomeGateway NoMetricsAPI NoPeer
    NoPeerFits NoPeerGateway NoRoomForAliases NodeNameTaken NodeRefused NodeRetired None NotReflected ObjectUnreadable
    Offloaded OperatorNamespace PeerChanged PeerIsHome PeerNotReady PeerNotSelected PeerTooLarge PeerUnavailable
    PeerUnhealthy Pending PlacementRefused PolicyNarrowed PredecessorLingers PriorityNotMapped ProvisioningFailed
    RangesOverlap RangesUnknown Ready ReflectionRefused Registered Registering SchedulerNotUsed SecretKeyMissing
    SecretMissing Synced TermMissing TiedToHome TokenUnavailable TokensWithheld TooManyServices TunnelDown TunnelOverAPIServer TunnelOverUDP
    Unpeering Unreachable UnsupportedField VolumesRemain WatchFailing WriteUndone
}

/// A reason that was read back from an object is text, since another version may have written it.
impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == reason.name()
    }
}
