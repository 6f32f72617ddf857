//! Paged caches: describing one once, and then moving its pages by number.

use crate::{
    engine::Engine,
    transfer::{Pattern, PreparedTransfer, operation},
};
use kvferry_core::{
    address::{Direction, LocalAddr, Span},
    blocks::{PagePair, Strides},
    paged::{Axis, Strided, push_runs},
};
use kvferry_hal::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The version of a [`CacheLayout`]'s bytes.
const VERSION: u32 = 1;
const LAYER_COUNT_MAX: usize = 1 << 16;
const AXIS_COUNT_MAX: usize = 16;
const ENCODED_LEN_MAX: usize = 16 << 20;
/// The most runs of bytes that one page of a transfer has, over all its layers.
const RUN_COUNT_MAX: u64 = 1 << 20;

/// One tensor of a paged cache, which is usually a layer's. It may be strided or permuted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// The address of its first element.
    pub address: LocalAddr,
    /// Its dtype, shape and strides.
    pub format: TensorFormat,
}

/// How the elements of a [`Tensor`] lie in memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorFormat {
    /// The name of its elements' type, such as `bfloat16`. Two ends must give the same.
    pub dtype: String,
    /// The bytes of one element.
    pub element_len: u64,
    /// How many positions each axis has.
    pub shape: Vec<u64>,
    /// For each axis, the bytes from one position to the next.
    pub strides: Vec<u64>,
    /// The axis whose positions are pages.
    pub page_axis: usize,
    /// The axis whose positions are attention heads, if a transfer may take only some.
    pub head_axis: Option<usize>,
}

/// All that a peer needs in order to reach the pages of a cache. It comes from
/// [`Engine::register_cache`], and travels as [bytes](CacheLayout::to_bytes).
///
/// ```
/// use kvferry::{CacheLayout, Config, Engine, LocalAddr, PreparedTransfer, Selection};
/// use kvferry::{Tensor, TensorFormat};
///
/// // One layer, with three pages of two bytes.
/// let (mut computed, mut cache) = (*b"aabbcc", *b"......");
/// let layers = |bytes: &mut [u8; 6]| {
///     let (dtype, shape, strides) = ("uint8".into(), vec![3, 2], vec![2, 1]);
///     let format =
///         TensorFormat { dtype, element_len: 1, shape, strides, page_axis: 0, head_axis: None };
///     [Tensor { address: LocalAddr::of(bytes.as_mut_ptr()), format }]
/// };
/// let prefill = Engine::start(Config::new("127.0.0.1")?)?;
/// let decode = Engine::start(Config::new("127.0.0.1")?)?;
/// // SAFETY: both arrays outlive the engines, and are left alone while they are registered.
/// let ours = unsafe { prefill.register_cache(&layers(&mut computed)) }?;
/// let sent = unsafe { decode.register_cache(&layers(&mut cache)) }?.to_bytes();
///
/// let theirs = CacheLayout::from_bytes(&sent)?;
/// let write = PreparedTransfer::write(&ours, &theirs, &[0, 1], &[2, 0], &Selection::default())?;
/// // SAFETY: `computed` outlives the call.
/// unsafe { prefill.run(&write) }?;
///
/// decode.unregister_cache(&theirs)?;
/// assert_eq!(&cache, b"bb..aa");
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheLayout {
    version: u32,
    engine: String,
    formats: Vec<TensorFormat>,
    /// The address of each layer, and the position of its format.
    layers: Vec<(u64, usize)>,
}

/// The part of each page that a transfer moves. By default it is all of it.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// The positions of our layers.
    pub layers: Option<Vec<usize>>,
    /// The peer's layer for each of ours. By default each has the position of ours.
    pub remote_layers: Option<Vec<usize>>,
    /// Our heads.
    pub heads: Option<Range<u64>>,
    /// The peer's heads, which must be as many as ours.
    pub remote_heads: Option<Range<u64>>,
}

impl TensorFormat {
    fn at(&self, start: u64) -> Strided {
        let axes = self.shape.iter().zip(&self.strides).map(|(&len, &stride)| Axis { len, stride });
        Strided { start, element_len: self.element_len, axes: axes.collect() }
    }

    fn check(&self) -> Result<(), String> {
        let count = self.shape.len();
        if count > AXIS_COUNT_MAX || self.strides.len() != count {
            Err(format!("it needs a stride for each of at most {AXIS_COUNT_MAX} axes"))
        } else if self.element_len == 0 {
            Err("its elements have no bytes".into())
        } else if self.page_axis >= count {
            Err(format!("it has {count} axes, so the page axis cannot be {}", self.page_axis))
        } else if self.head_axis.is_some_and(|axis| axis >= count || axis == self.page_axis) {
            Err("its head axis must be one of its axes, and not the page axis".into())
        } else {
            Ok(())
        }
    }
}

impl CacheLayout {
    fn new(engine: &str, tensors: &[Tensor]) -> Result<Self> {
        let (mut formats, mut layers) = (Vec::new(), Vec::new());
        for Tensor { address, format } in tensors {
            // Formats usually repeat within a few layers, so only the last 8 are searched.
            let recent = formats.iter().enumerate().rev().take(8).find(|it| it.1 == format);
            let position = recent.map(|(position, _)| position).unwrap_or(formats.len());
            formats.extend((position == formats.len()).then(|| format.clone()));
            layers.push((address.0, position));
        }
        let layout = Self { version: VERSION, engine: engine.into(), formats, layers };
        layout.extents().map(|_| layout)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave, in any process.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let unusable = |cause| Error::invalid(format!("the cache's layout is unusable: {cause}"));
        if bytes.len() > ENCODED_LEN_MAX {
            return Err(unusable("it is longer than 16 MiB".into()));
        }
        match serde_json::from_slice(bytes).map_err(|error| unusable(error.to_string()))? {
            Versioned { version: VERSION } => {}
            Versioned { version } => {
                return Err(unusable(format!(
                    "it has version {version}, and this release reads {VERSION}"
                )));
            }
        }
        let layout: Self = serde_json::from_slice(bytes).map_err(|it| unusable(it.to_string()))?;
        layout.extents().map(|_| layout).map_err(|error| unusable(error.to_string()))
    }

    /// Encodes it for a peer, in about 20 bytes for each layer.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a layout has only numbers, text and lists")
    }

    /// The name of the engine that has the cache.
    pub fn engine(&self) -> &str {
        &self.engine
    }

    /// How many tensors it has.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// The memory of each layer. This also validates the layout, so both constructors call it.
    fn extents(&self) -> Result<Vec<Span>> {
        if !(1..=LAYER_COUNT_MAX).contains(&self.layers.len()) {
            return Err(Error::invalid(format!("a cache has from 1 to {LAYER_COUNT_MAX} tensors")));
        }
        let extent = |&(start, position): &(u64, usize)| {
            let format = self.formats.get(position).ok_or("it has no format")?;
            format.check()?;
            let unfit = "it is empty, or some of its elements share their memory";
            format.at(start).extent().ok_or_else(|| String::from(unfit))
        };
        let named =
            |(at, layer)| extent(layer).map_err(|it| Error::invalid(format!("tensor {at}: {it}")));
        self.layers.iter().enumerate().map(named).collect()
    }

    /// The regions that hold the layers. Views of one allocation may interleave, so extents
    /// that overlap are merged.
    fn regions(&self) -> Result<Vec<Span>> {
        let mut spans = self.extents()?;
        spans.sort_unstable_by_key(|span| span.start);
        spans.dedup_by(|next, kept| {
            let overlaps = next.start < kept.start + kept.len;
            if overlaps {
                kept.len = kept.len.max(next.start + next.len - kept.start);
            }
            overlaps
        });
        Ok(spans)
    }

    /// Page 0 of a layer, cut down to `heads`. It must have `last_page` too.
    fn page_of(
        &self,
        layer: usize,
        heads: Option<&Range<u64>>,
        last_page: Option<u32>,
    ) -> Result<Page<'_>, String> {
        let missing = || format!("has {} layers, and so no layer {layer}", self.layers.len());
        let &(start, position) = self.layers.get(layer).ok_or_else(missing)?;
        let format = &self.formats[position];
        let mut elements = format.at(start);
        if let Some(Range { start, end }) = heads.cloned() {
            let axis = format.head_axis.ok_or("was registered without a head axis")?;
            if start >= end || end > format.shape[axis] {
                return Err(format!(
                    "has {} heads, and so not {start} to {end}",
                    format.shape[axis]
                ));
            }
            elements.narrow(axis, start, end - start);
        }
        let Axis { len, stride } = elements.axes.remove(format.page_axis);
        match last_page.filter(|&page| u64::from(page) >= len) {
            Some(page) => Err(format!("has {len} pages, and so no page {page}")),
            None => {
                let head_axis = format.head_axis.map(|at| at - usize::from(at > format.page_axis));
                Ok(Page { dtype: &format.dtype, elements, head_axis, stride })
            }
        }
    }
}

struct Page<'a> {
    dtype: &'a str,
    elements: Strided,
    /// Among the axes of `elements`.
    head_axis: Option<usize>,
    /// The bytes to the next page.
    stride: u64,
}

impl Page<'_> {
    /// What must be the same at both ends.
    fn kind(&self) -> (&str, u64, Vec<u64>) {
        let shape = self.elements.axes.iter().map(|axis| axis.len);
        (self.dtype, self.elements.element_len, shape.collect())
    }
}

impl Engine {
    /// Registers the memory of `tensors`, with any gaps inside each, and describes it for peers.
    /// Tensors in a buffer from [`allocate`](Engine::allocate) are only described.
    ///
    /// # Safety
    /// As for [`register`](Engine::register), until [`unregister_cache`](Engine::unregister_cache).
    pub unsafe fn register_cache(&self, tensors: &[Tensor]) -> Result<CacheLayout> {
        let layout =
            CacheLayout::new(self.name(), tensors).map_err(|e| e.during("register a cache"))?;
        // SAFETY: the caller keeps the memory until it is unregistered or the engine is closed.
        unsafe { self.register(&self.own_regions(&layout)?) }.map(|()| layout)
    }

    /// Withdraws a cache of this engine, as [`unregister`](Engine::unregister) does a region.
    /// A buffer from [`allocate`](Engine::allocate) stays registered.
    pub fn unregister_cache(&self, layout: &CacheLayout) -> Result<()> {
        let regions = self.own_regions(layout)?;
        self.unregister(&regions.iter().map(|span| LocalAddr(span.start)).collect::<Vec<_>>())
    }

    /// The regions that exist only for the cache.
    fn own_regions(&self, layout: &CacheLayout) -> Result<Vec<Span>> {
        let (registry, mut regions) = (&self.open_parts()?.node.registry, layout.regions()?);
        regions.retain(|&span| !registry.is_allocated(span));
        Ok(regions)
    }
}

impl PreparedTransfer {
    /// Copies each of `pages` in our cache `local` to the page of `remote` that stands at the same
    /// position in `remote_pages`.
    ///
    /// Without the page axis, and with only the selected heads, two layers must have the same shape
    /// and order of axes. Their strides may differ. The time that this takes grows with the pages
    /// plus the layers, and not with their product.
    pub fn write(
        local: &CacheLayout,
        remote: &CacheLayout,
        pages: &[u32],
        remote_pages: &[u32],
        selection: &Selection,
    ) -> Result<Self> {
        Self::of_pages(Direction::Write, [local, remote], [pages, remote_pages], selection)
    }

    /// The reverse of [`write`](Self::write): fills `pages` of `local` from `remote_pages`.
    pub fn read(
        local: &CacheLayout,
        remote: &CacheLayout,
        pages: &[u32],
        remote_pages: &[u32],
        selection: &Selection,
    ) -> Result<Self> {
        Self::of_pages(Direction::Read, [local, remote], [pages, remote_pages], selection)
    }

    fn of_pages(
        direction: Direction,
        caches: [&CacheLayout; 2],
        pages: [&[u32]; 2],
        selection: &Selection,
    ) -> Result<Self> {
        let peer = caches[1].engine();
        let pattern = pattern(direction, caches, pages, selection);
        let pattern =
            pattern.map_err(|cause| Error::invalid(cause).during(operation(peer, direction)))?;
        Ok(Self::of(peer, direction, pattern))
    }
}

/// Each pair has our end first.
fn pattern(
    direction: Direction,
    [local, remote]: [&CacheLayout; 2],
    pages: [&[u32]; 2],
    selection: &Selection,
) -> Result<Pattern, String> {
    let all_of = |cache: &CacheLayout| (0..cache.layer_count()).collect::<Vec<_>>();
    let our_layers = selection.layers.clone().unwrap_or_else(|| all_of(local));
    let given = selection.remote_layers.as_ref().or(selection.layers.as_ref());
    let their_layers = given.cloned().unwrap_or_else(|| all_of(remote));
    check_pairs("layer", direction, [&our_layers, &their_layers])?;
    check_pairs("page", direction, pages)?;

    let [our_last, their_last] = pages.map(|pages| pages.iter().copied().max());
    let (mut runs, mut strides) = (Vec::new(), Vec::new());
    for (our_layer, their_layer) in our_layers.into_iter().zip(their_layers) {
        let ours = local.page_of(our_layer, selection.heads.as_ref(), our_last);
        let theirs = remote.page_of(their_layer, selection.remote_heads.as_ref(), their_last);
        let ours = ours.map_err(|cause| format!("our cache {cause}"))?;
        let theirs = theirs.map_err(|cause| format!("the peer's cache {cause}"))?;
        if ours.kind() != theirs.kind() {
            let [ours, theirs] =
                [ours.kind(), theirs.kind()].map(|it| format!("{:?} of {:?}", it.2, it.0));
            return Err(format!("a page of layer {our_layer} is {ours} here, and {theirs} there"));
        }
        if ours.head_axis.zip(theirs.head_axis).is_some_and(|(ours, theirs)| ours != theirs) {
            let remedy = "register a permuted view, so that the axes have one order at both ends";
            return Err(format!("the two caches have their heads on different axes; {remedy}"));
        }
        if !push_runs(&ours.elements, &theirs.elements, &mut runs, RUN_COUNT_MAX) {
            let remedy = "move fewer layers at once, or give both caches one order of axes";
            return Err(format!("a page falls into over {RUN_COUNT_MAX} pieces; {remedy}"));
        }
        strides.resize(runs.len(), Strides { local: ours.stride, remote: theirs.stride });
    }
    let page_len = runs.iter().try_fold(0u64, |len, run| len.checked_add(run.len));
    let len = page_len.and_then(|len| len.checked_mul(pages[0].len() as u64));
    let pairs = pages[0].iter().zip(pages[1]).map(|(&local, &remote)| PagePair { local, remote });
    Ok(Pattern { runs, strides, pages: pairs.collect(), len: len.ok_or("it has too many bytes")? })
}

/// Blocks move in no particular order, so a destination that is named twice has no defined result.
fn check_pairs<T: Copy + Ord + std::fmt::Display>(
    noun: &str,
    direction: Direction,
    [ours, theirs]: [&[T]; 2],
) -> Result<(), String> {
    if ours.len() != theirs.len() {
        return Err(format!(
            "{} {noun}s here and {} there do not pair up",
            ours.len(),
            theirs.len()
        ));
    }
    let mut destinations = if direction == Direction::Read { ours } else { theirs }.to_vec();
    destinations.sort_unstable();
    match destinations.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(format!("{noun} {} is a destination twice", pair[0])),
        None => Ok(()),
    }
}
